"""Turns LLVM IR into object code."""

from typing import Any

import llvmlite.binding as llvm

from gerund.drivers.cpu.machine import Machine


class Backend:
    """LLVM's optimiser and code generator for one machine, which need not be this one."""

    def __init__(self, machine: Machine) -> None:
        if machine.triple == llvm.get_process_triple():
            # Each further target costs resident memory.
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
        else:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        self._machine = machine

    def target(self) -> Any:
        machine = self._machine
        features = [f"+{name}" for name in machine.features]
        # A hypervisor may hide features that the CPU's name implies. Each of these also takes
        # along all that build on it.
        optional = ("avx", "avx2", "fma", "f16c", "avx512f") if machine.is_x86 else ("sve",)
        features += [f"-{name}" for name in optional if not machine.has(name)]
        level = 3 if machine.optimised else 0
        return llvm.Target.from_triple(machine.triple).create_target_machine(
            machine.cpu, ",".join(features), opt=level, reloc="pic", codemodel="small"
        )

    def object_code(self, source: str, symbol: str = "entry") -> bytes:
        return bytes(self._emit(source, symbol, "emit_object"))

    def assembly(self, source: str) -> str:
        return str(self._emit(source, "entry", "emit_assembly"))

    def _emit(self, source: str, symbol: str, method: str) -> Any:
        options = llvm.create_pipeline_tuning_options(
            speed_level=2 if self._machine.optimised else 0
        )
        # Kernels come vectorised and unrolled; doing it again only costs compile time.
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        # The loader reserves an object's pages up front but overlooks the table through which it
        # calls libraries. One writable byte makes it reserve a page that the table fits into.
        source = source.replace("@entry(", f"@{symbol}(") + f"\n@{symbol}_room = global i8 1"
        with (
            self.target() as target,
            llvm.create_context() as context,
            llvm.parse_assembly(source, context) as module,
            llvm.create_pass_builder(target, options) as builder,
        ):
            module.triple, module.data_layout = self._machine.triple, str(target.target_data)
            module.verify()
            with builder.getModulePassManager() as passes:
                passes.run(module, builder)
            return getattr(target, method)(module)
