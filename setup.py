"""Builds csrc/ into hybridload's extensions. Everything else is in pyproject.toml.

_native         the CPU kernels; always
_cuda           the GPU back end; where there is an NVIDIA driver, or as HYBRIDLOAD_CUDA=1 or 0 says
_cuda_emulator  the same source on the host, for the tests; only in a build in place, and not on Windows

For Windows the compiler is MinGW's, there or elsewhere: the kernels are written with GCC's vector types.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import nanobind
from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).parent / "tools"))
import cuda_toolkit
import target_python

PYTHON = target_python.find()
HAS_GPU = not PYTHON.is_windows and cuda_toolkit.is_wanted()
if sys.platform == "darwin":  # python.org's Python would compile each CPU's kernels for both Arm and x86-64
    os.environ.setdefault("ARCHFLAGS", f"-arch {PYTHON.machine}")

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
X86 = {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI, "avx512_bf16": [*VNNI, "-mavx512bf16"]}
X86 |= {"amx": AVX512, "amx_emulated": AVX512}  # the tile instructions are in assembly, and need no flag
ARM = {"neon": ["-march=armv8.2-a+dotprod"]}
TARGETS = {"portable": [], **{"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(PYTHON.machine, {})}

# Without contraction, a sum is rounded as it is written, and so alike in every kernel.
COMMON = ["-std=c++20", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-fno-strict-aliasing"]
COMMON.append("-fstrict-overflow")  # Python's own -fwrapv costs sign extensions in the hot loops
if PYTHON.is_windows:  # GCC cannot align Windows' stack to more than 16 bytes, yet spills vectors as if it had
    COMMON.append("-Wa,-muse-unaligned-vector-move")
WARNINGS = ("-Wall", "-Wextra")
EXTRA = shlex.split(os.environ.get("HYBRIDLOAD_CXXFLAGS", ""))  # for -Werror and sanitizers

# Each GPU's code, and the architecture that it is written for. Code for x.0 runs on every x.y, and any other GPU
# compiles the intermediate code of an architecture when it first loads it. From 9.0, kernels overlap.
GPUS = {"compute_80": ["sm_80", "sm_86", "sm_89"], "compute_90": ["sm_90", "sm_100", "sm_120"]}


def in_csrc(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path("csrc").glob(pattern))


GPU_KERNELS = in_csrc("cuda/kernels/*.cu")
GPU_RUNTIME = "csrc/cuda/device.cpp"
SYSTEM = "system_windows.cpp" if PYTHON.is_windows else "system_posix.cpp"
SHARED = in_csrc("system.cpp", SYSTEM, "sampling/*.cpp")  # in every extension
GPU_HOST = [source for source in in_csrc("cuda/*.cpp") if source != GPU_RUNTIME]
EMULATOR = [GPU_RUNTIME, *in_csrc("cuda/emulator/*.cpp")]

# Only nanobind and the files named *bindings.cpp see Python's headers. All other objects serve every Python.
NANOBIND = Path(nanobind.__file__).parent
BINDING_FLAGS = [f"-isystem{NANOBIND / each}" for each in ("include", "ext/robin_map/include")]
BINDING_FLAGS += [*PYTHON.compiler_flags, "-DNB_DOMAIN=hybridload"]  # other packages may have another C++ library


class Job(NamedTuple):
    """One source file to compile, with its own flags, into a folder of objects."""

    source: str
    flags: tuple[str, ...] = WARNINGS
    folder: str = ""

    @property
    def is_for_nvcc(self) -> bool:
        return self.folder == "nvcc"

    @property
    def is_slow(self) -> bool:
        return self.is_for_nvcc or "/targets/" in self.source or "/emulator/launch" in self.source


def jobs_of(extension: str) -> list[Job]:
    """Returns an extension's objects in the order of linking.

    Baseline code comes first: the linker keeps the first copy of a standard library function.
    """
    jobs = [Job(str(NANOBIND / "src/nb_combined.cpp"), ("-Os", "-w")), *map(Job, SHARED)]
    if extension == "hybridload._native":
        jobs += map(Job, in_csrc("*bindings.cpp", "cpu/*.cpp", "cpu/ops/*.cpp", "files/*.cpp"))
        jobs += [Job(f"csrc/cpu/targets/{name}.cpp", (*WARNINGS, *flags)) for name, flags in TARGETS.items()]
    elif extension == "hybridload._cuda":
        jobs += [Job(source, (*WARNINGS, "-O2", "-DHL_TARGET=cuda"), "_cuda") for source in GPU_HOST]
        jobs += [Job(source, (), "nvcc") for source in (GPU_RUNTIME, *GPU_KERNELS)]
    else:
        flags = (*WARNINGS, "-DHL_TARGET=emulator", "-DHL_EMULATED")
        jobs += [Job(source, (*flags, "-O1"), "_cuda_emulator") for source in GPU_HOST]
        jobs += [Job(source, (*flags, "-O2"), "_cuda_emulator") for source in EMULATOR]
    return jobs


def is_stale(output: Path, flags: list[str]) -> bool:
    """Whether an object had other flags, or is older than a file in the make rule that its compiler wrote."""
    rules, stamp = output.with_suffix(".d"), output.with_suffix(".flags")
    if not (output.exists() and rules.exists() and stamp.exists() and stamp.read_text() == shlex.join(flags)):
        return True
    needed = [Path(name) for name in rules.read_text().replace("\\\n", " ").partition(": ")[2].split()]
    built = output.stat().st_mtime
    return any(not path.exists() or path.stat().st_mtime > built for path in needed)


def nvcc(*arguments: object) -> str:
    if not (program := cuda_toolkit.find_nvcc()):  # pip installs it, unless it was told not to isolate the build
        raise CompileError(f"The GPU back end needs nvcc. Run: pip install {shlex.join(cuda_toolkit.requirements())}")
    result = subprocess.run([program, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise CompileError(f"nvcc failed, as shown above. HYBRIDLOAD_CUDA=0 builds without it.\n{result.stdout}")
    return result.stdout


def mingw():
    """Returns MinGW's compiler, which links its own libraries in, so that users need none of its DLLs."""
    from distutils.unixccompiler import UnixCCompiler  # setuptools supplies it

    command = shlex.split(os.environ.get("CXX", "g++"), posix=os.name == "posix")
    if not shutil.which(command[0]):
        raise CompileError(f"{command[0]} was not found. Install a wheel, or put MinGW-w64's g++ on the PATH.")
    compiler, compiles, links = UnixCCompiler(), [*command, "-DNDEBUG"], [*command, "-shared", "-static", "-s"]
    compiler.set_executables(compiler_so=compiles, compiler_so_cxx=compiles, compiler_cxx=command)
    compiler.set_executables(linker_so=links, linker_so_cxx=links, linker_exe=command, linker_exe_cxx=command)
    return compiler


class BuildKernels(build_ext):
    """Compiles in parallel, each instruction set with its own flags, and only what changed."""

    def finalize_options(self) -> None:
        super().finalize_options()
        if self.inplace or self.editable_mode:  # pip would use a new folder each time
            self.build_temp = f"build/temp.{self.plat_name}-{sys.implementation.cache_tag}"
        else:
            self.extensions = [each for each in self.extensions if not each.name.endswith("_emulator")]
        if not PYTHON.is_running:
            self.build_temp = f"build/temp.{PYTHON.platform_tag}"

    def get_ext_filename(self, name: str) -> str:
        return os.path.join(*name.split(".")) + PYTHON.suffix  # noqa: PTH118

    def build_extensions(self) -> None:
        generated = Path(self.build_temp, "generated")
        subprocess.run([sys.executable, "tools/codebooks.py", generated / "codebooks.h"], check=True)
        self.includes = ["-Icsrc", f"-I{generated}"]
        if PYTHON.is_windows:
            self.compiler = mingw()
        self.compiler.set_include_dirs([])  # the running Python's
        jobs = dict.fromkeys(job for extension in self.extensions for job in jobs_of(extension.name))
        slow_first = sorted(jobs, key=lambda job: not job.is_slow)  # so that all cores finish together
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self.objects = dict(zip(slow_first, pool.map(self.compile, slow_first)))
        super().build_extensions()

    def copy_extensions_to_source(self) -> None:
        if PYTHON.has_stable_abi:  # Python would prefer an earlier build for its version alone
            for each in self.extensions:
                Path(*each.name.split(".")).with_suffix(sysconfig.get_config_var("EXT_SUFFIX")).unlink(missing_ok=True)
        super().copy_extensions_to_source()

    def compile(self, job: Job) -> str:
        return self.compile_with_nvcc(job.source) if job.is_for_nvcc else self.compile_for_host(*job)

    def refresh(self, output: Path, flags: list[str], compile_with: Callable[[list[str]], object]) -> str:
        if self.force or is_stale(output, flags):
            compile_with([*flags, "-MMD", "-MF", str(output.with_suffix(".d"))])
            output.with_suffix(".flags").write_text(shlex.join(flags))
        return str(output)

    def compile_for_host(self, source: str, flags: tuple[str, ...], folder: str) -> str:
        if source.endswith(("bindings.cpp", "nb_combined.cpp")):
            folder, flags = Path(folder, f"python{PYTHON.digits}"), (*BINDING_FLAGS, *flags)
        directory = str(Path(self.build_temp, folder))
        return self.refresh(
            Path(self.compiler.object_filenames([source], output_dir=directory)[0]),
            [*COMMON, *self.includes, *flags, *EXTRA],
            lambda flags: self.compiler.compile([source], output_dir=directory, extra_postargs=flags),
        )

    def compile_with_nvcc(self, source: str) -> str:
        output, known = Path(self.build_temp, "cuda", Path(source).name + ".o"), nvcc("--list-gpu-code").split()
        output.parent.mkdir(exist_ok=True)
        flags = ["-std=c++20", "-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden"]
        flags += ["-DHL_TARGET=cuda", "--threads=0", *self.includes]
        for architecture, gpus in GPUS.items():
            codes = ",".join([architecture, *(gpu for gpu in gpus if gpu in known)])
            flags.append(f"-gencode=arch={architecture},code=[{codes}]")
        flags += ["-Werror=all-warnings"] if "-Werror" in EXTRA else []
        return self.refresh(output, flags, lambda flags: nvcc(*flags, "-c", source, "-o", output))

    def build_extension(self, extension: Extension) -> None:
        output = self.get_ext_fullpath(extension.name)
        objects = [self.objects[job] for job in jobs_of(extension.name)]
        if extension.name == "hybridload._cuda":
            Path(output).parent.mkdir(parents=True, exist_ok=True)
            libraries = f"-L{cuda_toolkit.find_nvcc().parent.parent / 'lib'}"  # PyPI's nvcc looks only in lib64
            nvcc("-shared", "-arch=sm_80", "-Xlinker=--exclude-libs,ALL", *objects, libraries, "-ldl", "-o", output)
        else:
            flags = ["-pthread", *PYTHON.libraries, *EXTRA]
            self.compiler.link_shared_object(objects, output, extra_postargs=flags, target_lang="c++")


class BuildWheel(bdist_wheel):
    """Names the wheel after the Python that it is for."""

    def get_tag(self) -> tuple[str, str, str]:
        python, abi, platform = super().get_tag()
        if not PYTHON.is_running:
            python, abi, platform = f"cp{PYTHON.digits}", f"cp{PYTHON.digits}", PYTHON.platform_tag
        return (f"cp{PYTHON.digits}", "abi3", platform) if PYTHON.has_stable_abi else (python, abi, platform)


def extensions() -> list[Extension]:
    wanted = {
        "hybridload._native": True,
        "hybridload._cuda_emulator": not PYTHON.is_windows,
        "hybridload._cuda": HAS_GPU,
    }
    return [Extension(name, []) for name, is_wanted in wanted.items() if is_wanted]  # `jobs_of` has the sources


setup(
    ext_modules=extensions(),
    setup_requires=cuda_toolkit.requirements() if HAS_GPU else [],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": BuildWheel},
)
