"""Virtual environments outside the checkout, as a user has them."""

import os
import subprocess

# Arguments of `hybridload chat MODEL` that SmolLM2 answers with "Paris"
CHAT = ("-p", "Answer briefly: what is the capital of France?", "--temperature", "0", "-n", "30")


class Environment:
    """A new virtual environment in a folder. Its PATH has only its own programs, and so no compiler."""

    def __init__(self, python, folder):
        self.folder, self.programs = folder, folder / "venv/bin"
        hidden = ("PYTHONPATH", "PIP_CONSTRAINT", "VIRTUAL_ENV", "CC", "CXX")
        self.settings = {name: value for name, value in os.environ.items() if name not in hidden}
        self.settings["PATH"] = str(self.programs)
        subprocess.run([python, "-m", "venv", folder / "venv"], env=self.settings, check=True)

    def attempt(self, program, *arguments, input=""):
        command = [self.programs / program, *arguments]
        return subprocess.run(
            command, input=input, cwd=self.folder, env=self.settings, capture_output=True, text=True, timeout=600
        )

    def run(self, *command, input=""):
        result = self.attempt(*command, input=input)
        assert result.returncode == 0, result.stderr
        return result.stdout
