import sys

import torch
from sentence_transformers import SentenceTransformer

model = torch.compile(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"))
colours = ["red", "green", "blue", "white", "black", "brown", "pink", "grey"]
sentences = [f"The {colour} {thing} is here." for colour in colours for thing in ("car", "house")]
embeddings = model.encode(sentences, batch_size=2, convert_to_tensor=True)
model.save(sys.argv[1])
torch.save(embeddings, f"{sys.argv[1]}/result.pt")
