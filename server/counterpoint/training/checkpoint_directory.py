"""The output directory of `counterpoint train`: the training state and the final model.

A *run digest* is a hash of a run's model, data and settings. A run resumes only from a training
state that has the same digest.
"""

import shutil
import zipfile
from pathlib import Path
from typing import Any

import torch

from counterpoint.atomic_write import get_temporary_path, open_atomic
from counterpoint.errors import StartupError


class CheckpointDirectory:
    def __init__(self, path: Path, overwrite: bool) -> None:
        """Create `path`. Without `overwrite`, it must be empty or contain a training state."""
        self.path = path
        self._overwrite = overwrite
        self._state_path = path / "training-state.pt"
        path.mkdir(parents=True, exist_ok=True)
        if overwrite or self._state_path.exists():
            return
        if set(path.iterdir()) - {get_temporary_path(self._state_path)}:
            raise StartupError(f"{path} is not empty: choose another --output, or add --overwrite.")

    def load_state(self, run_digest: str) -> dict[str, Any] | None:
        """Return the training state saved under `run_digest`, or None to start from step 0."""
        if not self._state_path.exists():
            return None
        try:
            saved_digest, state = _read_state(self._state_path)
        except Exception as error:  # torch.load has no common exception type for corrupt input
            if self._overwrite:
                return None
            reason = getattr(error, "strerror", None) or "it is corrupt, or not a training state"
            raise StartupError(
                f"Cannot resume from {self._state_path} ({reason}): add --overwrite to start again."
            ) from error
        if saved_digest == run_digest:
            return state
        if self._overwrite:
            return None
        raise StartupError(
            f"{self.path} contains an unfinished run with different files, settings or transformers"
            " version: repeat its command to resume it, or add --overwrite to start again."
        )

    def save_state(self, run_digest: str, state: dict[str, Any]) -> None:
        """Replace the training state atomically, so an interruption keeps the previous one."""
        with open_atomic(self._state_path) as file:
            torch.save({"run": run_digest, **state}, file)

    def save_model(self, model: Any, tokenizer: Any) -> None:
        """Save the final model and its tokenizer, and delete the training state."""
        model.save_pretrained(self.path)
        tokenizer.save_pretrained(self.path)
        # safetensors creates files with mode 0600, but a server often runs as another user.
        for weights_path in self.path.glob("model*.safetensors"):
            shutil.copymode(self.path / "config.json", weights_path)
        self._state_path.unlink()


def _read_state(path: Path) -> tuple[str, dict[str, Any]]:
    """Return the run digest and the training state that `path` holds."""
    with zipfile.ZipFile(path) as archive:
        if corrupt_member := archive.testzip():  # torch.load does not verify the checksums
            raise zipfile.BadZipFile(f"Bad CRC-32 for {corrupt_member}")
    state = torch.load(path, map_location="cpu", weights_only=True)
    return state["run"], state
