"""Small models of many architectures. Each comes with a function that makes its arguments."""

import functools
import inspect

import torch
import transformers
from torch import nn

TRANSFORMERS = """
albert bart bert big_bird bloom camembert codegen cohere convbert convnext deberta deberta-v2 deit
dinov2 distilbert electra ernie esm falcon gemma gemma2 gemma3_text gpt2 gpt_bigcode gpt_neox gptj
granite llama m2m_100 mamba marian mbart mistral mixtral mobilebert mobilenet_v2 modernbert mpnet
mpt mt5 olmo olmo2 opt pegasus phi phi3 qwen2 qwen2_moe qwen3 resnet roberta roformer segformer
stablelm starcoder2 swin t5 vit wav2vec2 whisper xglm xlm-roberta xlnet
""".split()  # noqa: SIM905

_SIZES = {
    16: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size "
    "intra_bottleneck_size true_hidden_size",
    24: "intermediate_size d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "moe_intermediate_size shared_expert_intermediate_size",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads "
    "num_experts_per_tok num_conv_pos_embedding_groups",
    8: "head_dim d_kv d_head rotary_dim max_source_positions",
    4: "num_experts num_local_experts",
    1: "pad_token_id",
    32: "image_size",
    64: "vocab_size",
}
_STAGES = {"hidden_sizes": [16] * 4, "depths": [1] * 4, "conv_dim": [8] * 7}
_SPECIAL = {
    "swin": {"embed_dim": 8, "num_heads": [1] * 4, "window_size": 1, "num_layers": 4},
    "segformer": {"num_attention_heads": [1] * 4},
    "big_bird": {"attention_type": "original_full"},
    "codegen": {"num_attention_heads": 4, "rotary_dim": 4},
    # Eager itself is up to 1% from float64 otherwise: at 32 the last norms are over two values,
    # and rounding flips some of a million ReLUs.
    "mobilenet_v2": {"image_size": 96, "hidden_act": "silu"},
    "resnet": {"image_size": 96, "hidden_act": "silu"},
    "esm": {"position_embedding_type": "rotary"},
}


def _transformer(name):
    defaults = transformers.AutoConfig.for_model(name)
    known = vars(defaults).keys() | defaults.attribute_map.keys()
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split()} | _STAGES
    options = {key: value for key, value in sizes.items() if key in known} | _SPECIAL.get(name, {})
    options = {defaults.attribute_map.get(key, key): value for key, value in options.items()}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **options))
    side = options.get("image_size", 32)
    accepted = inspect.signature(model.forward).parameters
    makers = {
        "input_ids": lambda: torch.randint(3, 60, (2, 6)),
        "pixel_values": lambda: torch.randn(2, 3, side, side),
        "input_values": lambda: torch.randn(2, 4000),
        "input_features": lambda: torch.randn(2, 80, 16),
    }
    makers = {model.main_input_name: makers[model.main_input_name]}
    if "input_ids" in makers and "attention_mask" in accepted:
        makers["attention_mask"] = lambda: (torch.arange(6) < torch.tensor([[6], [4]])).long()
    if "decoder_input_ids" in accepted:
        makers["decoder_input_ids"] = lambda: torch.randint(3, 60, (2, 3))
    return model, lambda: ((), {key: make() for key, make in makers.items()})


def _sequences(count=1, **options):
    return lambda: (tuple(torch.randn(2, 3, 8) for _ in range(count)), options)


def _self_attention():
    x = torch.randn(2, 3, 8)
    return (x, x, x), {}


def _encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)


_PADDING = torch.tensor([[False, False, True], [False] * 3])
_CAUSAL = nn.Transformer.generate_square_subsequent_mask(3)
TORCH_MODULES = {
    "RNN": lambda: (nn.RNN(8, 4, 2), _sequences()),
    "GRU": lambda: (nn.GRU(8, 4, bidirectional=True), _sequences()),
    "LSTM": lambda: (nn.LSTM(8, 4, 2, dropout=0.2, batch_first=True), _sequences()),
    "LSTMCell": lambda: (nn.LSTMCell(8, 4), lambda: ((torch.randn(2, 8),), {})),
    "MultiheadAttention": lambda: (nn.MultiheadAttention(8, 2, batch_first=True), _self_attention),
    "TransformerEncoder": lambda: (_encoder(), _sequences()),
    "PaddedTransformerEncoder": lambda: (_encoder(), _sequences(src_key_padding_mask=_PADDING)),
    "Transformer": lambda: (
        nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        _sequences(2, tgt_mask=_CAUSAL),
    ),
    "EmbeddingBag": lambda: (nn.EmbeddingBag(9, 4), lambda: ((torch.randint(9, (2, 3)),), {})),
    "Normalizations": lambda: (
        nn.Sequential(
            *(nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True)),
            *(nn.GroupNorm(1, 3), nn.RMSNorm(8), nn.LocalResponseNorm(2), nn.Dropout1d()),
        ),
        _sequences(),
    ),
}


def _lora():
    import peft

    model, make_inputs = _transformer("llama")
    options = {"r": 2, "lora_dropout": 0.1, "init_lora_weights": False}
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"], **options)
    return peft.get_peft_model(model, config), make_inputs


class Forces(nn.Module):
    """An equivariant network's energy, and its gradient by the positions of the atoms."""

    def __init__(self, atoms):
        import e3nn.nn

        super().__init__()
        o3, hidden = e3nn.o3, "4x0e + 4x1o + 2x2e"
        self.harmonics = o3.SphericalHarmonics([0, 1, 2], normalize=True)
        self.products = nn.ModuleList(
            o3.FullyConnectedTensorProduct(a, self.harmonics.irreps_out, b, shared_weights=False)
            for a, b in (("1x0e", hidden), (hidden, "1x0e"))
        )
        self.radial = nn.ModuleList(
            e3nn.nn.FullyConnectedNet([4, 8, product.weight_numel], nn.functional.silu)
            for product in self.products
        )
        self.register_buffer("edges", (1 - torch.eye(atoms)).nonzero().T.contiguous())

    def forward(self, positions):
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            sources, targets = self.edges
            vectors = positions[sources] - positions[targets]
            basis = (vectors.norm(dim=1, keepdim=True) - torch.arange(4)).square().neg().exp()
            features, harmonics = positions.new_ones(len(positions), 1), self.harmonics(vectors)
            for product, radial in zip(self.products, self.radial, strict=True):
                messages = product(features[sources], harmonics, radial(basis))
                features = messages.new_zeros(len(positions), messages.shape[1])
                features = features.index_add(0, targets, messages) / len(positions)
            energy = features.sum()
            return energy, -torch.autograd.grad(energy, positions, create_graph=self.training)[0]


BUILDERS = {
    **TORCH_MODULES,
    **{name: functools.partial(_transformer, name) for name in TRANSFORMERS},
    "peft LoRA on llama": _lora,
    "e3nn forces": lambda: (Forces(6), lambda: ((torch.randn(6, 3),), {})),
}
