"""Installs the start-up file that registers hf-kvcompressed. All metadata is in setup.cfg."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

STARTUP_FILE = "kv_lm_eval.pth"


class BuildWithStartupFile(build_py):
    def run(self) -> None:
        super().run()
        # An editable install ignores build_lib, and data_files cannot reach site-packages.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(folder)
        self.copy_file(STARTUP_FILE, str(Path(folder, STARTUP_FILE)))


setup(cmdclass={"build_py": BuildWithStartupFile})
