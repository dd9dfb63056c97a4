"""Compiles LLVM text in this process, and keeps each distinct kernel for as long as it is used."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from firstlight.backends import disk_cache
from firstlight.backends.cpu.launcher import TableEntry, table_of, write_launcher
from firstlight.backends.cpu.llvm.builder import Module
from firstlight.backends.cpu.resources import has_memory, on_large_stack
from firstlight.backends.cpu.target import Target
from firstlight.diagnostics import (
    UNKNOWN_LOCATION,
    Phases,
    Reason,
    UnsupportedError,
    counters,
    is_logged,
    log,
)

_lock = threading.RLock()
_held_for_fork = contextlib.ExitStack()


def _before_fork() -> None:
    """Wait until no thread is inside LLVM, so that the child inherits a consistent state."""
    _held_for_fork.enter_context(_lock)
    # A finalizer that unloads code holds only llvmlite's own lock.
    if library := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        _held_for_fork.enter_context(library._lock._lock)


def _after_fork() -> None:
    _held_for_fork.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )

# LLVM aborts when an allocation fails. These sizes are well above its measured needs.
_BYTES_TO_LOAD = 256 << 20
_BYTES_TO_RUN = 32 << 20
_BYTES_PER_CHARACTER = 32  # of a module's text

_LIBRARIES_PER_LINKER = 64
_library_numbers = itertools.count()
_built: weakref.WeakValueDictionary[tuple[Target, KernelSpec], LoadedKernel] = (
    weakref.WeakValueDictionary()
)


class KernelSpec(NamedTuple):
    """A kernel that is not built yet: ``write(module, name, options)`` defines it."""

    write: Callable[[Module, str, Any], None]
    options: Hashable

    @property
    def kind(self) -> str:
        return self.write.__name__.removeprefix("write_")


class _Library:
    def __init__(self, tracker: Any, linker: Any) -> None:
        self.tracker = tracker
        # The finalizer holds the linker, so that it outlives the tracker even in a cycle.
        weakref.finalize(self, lambda _: tracker.close(), linker).atexit = False


class LoadedKernel:
    """A native function. Its library is unloaded when none of its functions is referenced."""

    __slots__ = ("__weakref__", "_library", "address", "workspace_bytes")

    def __init__(self, library: _Library, name: str, workspace_bytes: int) -> None:
        self._library = library
        self.address: int = library.tracker[name]
        self.workspace_bytes = workspace_bytes


def _unusable(detail: str) -> UnsupportedError:
    return UnsupportedError(Reason.PLATFORM, f"no native code: {detail}", UNKNOWN_LOCATION)


def _require_memory(size: int) -> None:
    if not has_memory(size):
        raise _unusable("too little memory is left for LLVM") from MemoryError()


@functools.cache
def _llvm() -> Any:
    _require_memory(_BYTES_TO_LOAD)
    try:
        import llvmlite.binding as llvm
    except (ImportError, OSError) as error:
        raise _unusable(f"llvmlite does not load ({error})") from error
    # llvmlite wraps its lock in Python, where a signal's exception can leave it held for good.
    lock = llvm.ffi.lib._lock
    in_c = {"__enter__": lock._lock.__enter__, "__exit__": lock._lock.__exit__}
    lock.__class__ = type("Lock", (type(lock),), in_c)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
def host_target() -> Target:
    llvm = _llvm()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        features = llvm.FeatureMap()
    if all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl")):
        vector_bytes = 64
    else:
        vector_bytes = 32 if features.get("avx2") and features.get("fma") else 16
    # MKL is tuned for Intel's CPUs, and our micro-kernels only for x86 with AVX2 or more.
    cpu = llvm.get_host_cpu_name()
    favours_blas = not cpu.startswith("znver") or vector_bytes < 32
    triple = llvm.get_process_triple()
    return Target(triple, cpu, features.flatten(), vector_bytes, favours_blas)


# The text is vectorized already: no IR pass runs, and a level above 1 is no faster.
_MACHINE_OPTIONS = {"opt": 1, "reloc": "pic", "codemodel": "small", "jit": True}


@functools.cache
def _machine(target: Target) -> Any:
    family = _llvm().Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, **_MACHINE_OPTIONS)


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """A linker leaks a little for each library, so it is replaced from time to time."""
    # RuntimeDyld maps code and constants separately, and aborts if they are over 2 GB apart.
    # JITLink does not, but llvmlite lacks it on Windows.
    return _llvm().create_lljit_compiler(use_jit_link=os.name != "nt", suppress_errors=True)


def compile_module(module: Module) -> bytes:
    llvm, text = _llvm(), str(module)
    if not module.is_private:
        log("llvm", lambda: text)

    def emit() -> bytes:
        _require_memory(_BYTES_TO_RUN + _BYTES_PER_CHARACTER * len(text))
        machine = _machine(module.target)
        # A context never frees its constants, so each module has its own.
        context = llvm.create_context()
        # Freeing it before its module would crash, so after an interrupt it is never freed.
        context._owned = True
        with llvm.parse_assembly(text, context) as parsed:
            if not module.is_private:
                log("asm", lambda: machine.emit_assembly(parsed.clone()))
            code = machine.emit_object(parsed)
        context._owned = False
        context.close()
        return code

    with _lock:
        return on_large_stack(emit)


def _object_code(module: Module, kernels: int) -> bytes:
    versions = _llvm().llvm_version_info, sys.modules["llvmlite"].__version__
    key = disk_cache.key_of(versions, _MACHINE_OPTIONS, module.target, module)
    code = None if is_logged("llvm") or is_logged("asm") else disk_cache.load(key)
    if code is None:
        code = compile_module(module)
        if not module.is_private:
            disk_cache.store(key, code)
        counters.kernels_built += kernels
    else:
        counters.kernels_loaded += kernels
    return code


def load(module: Module, names: Iterable[str], kernels: int = 0) -> list[LoadedKernel]:
    builder = _llvm().JITLibraryBuilder().add_object_img(_object_code(module, kernels))
    builder.add_current_process()
    for name, address in module.imports.items():
        builder.import_symbol(name, address)
    names = list(names)
    for name in names:
        builder.export_symbol(name)

    def link() -> _Library:
        _require_memory(_BYTES_TO_RUN)
        number = next(_library_numbers)
        linker = _linker(number // _LIBRARIES_PER_LINKER)
        return _Library(builder.link(linker, f"firstlight{number}"), linker)

    try:
        with _lock:
            library = on_large_stack(link)
    except RuntimeError as error:
        raise _unusable(f"it does not link ({error})") from error
    return [LoadedKernel(library, name, module.functions[name].workspace_bytes) for name in names]


def load_function(module: Module, name: str, prototype: Any) -> Callable[..., Any]:
    """Return a ctypes function that keeps its code loaded."""
    (code,) = load(module, [name])
    function = prototype(code.address)
    function.code = code
    return function


def prepare(
    specs: Sequence[KernelSpec], target: Target, phases: Phases, is_private: bool = False
) -> Callable[[], list[LoadedKernel]]:
    """Write the kernels that are not loaded yet into one module, and return LLVM's job.

    Any thread may run the job. It returns the loaded kernel for each of ``specs``.
    """
    codes = [_built.get((target, spec)) for spec in specs]
    missing = {f"{specs[i].kind}{i}": i for i, code in enumerate(codes) if code is None}
    module = Module(target, is_private)
    with phases.timing("emit"):
        for name, i in missing.items():
            specs[i].write(module, name, specs[i].options)

    def finish() -> list[LoadedKernel]:
        if missing:
            with _lock, phases.timing("llvm"):
                loaded = load(module, missing, len(missing))
                for i, code in zip(missing.values(), loaded, strict=True):
                    codes[i] = _built[target, specs[i]] = code
        return [code for code in codes if code is not None]

    return finish


def start(phases: Phases) -> None:
    """Load LLVM and the launcher. Any thread may call this."""
    with _lock, phases.timing("start llvm"):
        launcher()


def has_started() -> bool:
    return launcher.cache_info().currsize > 0


@functools.cache
def launcher() -> Callable[[bytes, bytes], int]:
    """Load the launcher, and test it to find out whether generated code can run at all."""
    if sys.byteorder != "little" or struct.calcsize("P") != 8:
        raise _unusable("this is not a 64-bit little-endian machine")
    module = Module(host_target())
    write_launcher(module, "launch")
    # A call through CFUNCTYPE releases the GIL.
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)
    launch = load_function(module, "launch", prototype)
    flags = ctypes.create_string_buffer(b"\0\1")
    two_checks = table_of([TableEntry(0, (0, 1, 0, 1, 1, offset)) for offset in range(2)])
    if launch(two_checks, struct.pack("2q", 0, ctypes.addressof(flags))) != 2:
        raise _unusable("the JIT failed its self-test")
    return launch
