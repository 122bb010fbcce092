"""Builds csrc/ into hybridload._native. Everything else is in pyproject.toml."""

import os
import platform
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
X86 = {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}
ARM = {"neon": ["-march=armv8.2-a+dotprod"]}
TARGETS = {"portable": [], **{"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), {})}

# Without contraction, a sum is rounded as it is written, and so alike in every kernel.
COMMON = ["-std=c++20", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-fno-strict-aliasing"]
WARNINGS = ["-Wall", "-Wextra"]
EXTRA = shlex.split(os.environ.get("HYBRIDLOAD_CXXFLAGS", ""))  # for -Werror and sanitizers

NANOBIND = Path(nanobind.__file__).parent
HEADERS = sorted(str(path) for path in Path("csrc").rglob("*.h"))


def native_sources() -> dict[str, list[str]]:
    """Each source file with its own flags.

    Baseline code comes first: the linker keeps the first copy of a standard library function.
    """
    baseline = [Path("csrc/bindings.cpp"), *Path("csrc/cpu").glob("*.cpp"), *Path("csrc/cpu/ops").glob("*.cpp")]
    sources = {str(path): WARNINGS for path in sorted(baseline)}
    return sources | {f"csrc/cpu/targets/{name}.cpp": WARNINGS + flags for name, flags in TARGETS.items()}


def is_stale(output: Path, rules: Path) -> bool:
    """Whether an object is older than a file named in the make rule that its compiler wrote."""
    if not (output.exists() and rules.exists()):
        return True
    needed = [Path(name) for name in rules.read_text().replace("\\\n", " ").split()[1:]]
    built = output.stat().st_mtime
    return any(not path.exists() or path.stat().st_mtime > built for path in [*needed, Path(__file__)])


class BuildKernels(build_ext):
    """Compiles in parallel, each instruction set with its own flags, and only what changed."""

    def build_extension(self, extension: Extension) -> None:
        generated = Path(self.build_temp, "generated")
        subprocess.run([sys.executable, "tools/codebooks.py", generated / "codebooks.h"], check=True)
        includes = ["-Icsrc", f"-I{generated}"]
        includes += [f"-isystem{NANOBIND / folder}" for folder in ("include", "ext/robin_map/include")]

        def compile_source(source: str, flags: list[str]) -> str:
            output = Path(self.compiler.object_filenames([source], output_dir=self.build_temp)[0])
            rules = output.with_suffix(".d")
            if self.force or is_stale(output, rules):
                flags = [*COMMON, *includes, *flags, *EXTRA, "-MMD", "-MF", str(rules)]
                self.compiler.compile([source], output_dir=self.build_temp, extra_postargs=flags)
            return str(output)

        sources = {str(NANOBIND / "src/nb_combined.cpp"): ["-Os", "-w"], **native_sources()}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_source, sources, sources.values()))
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(extension.name), extra_postargs=["-pthread", *EXTRA], target_lang="c++"
        )


setup(
    ext_modules=[Extension("hybridload._native", list(native_sources()), depends=HEADERS, language="c++")],
    cmdclass={"build_ext": BuildKernels},
)
