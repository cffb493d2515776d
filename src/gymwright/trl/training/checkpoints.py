"""The output folder, and the checkpoints in it."""

import json
import tempfile
import zipfile
from pathlib import Path

from gymwright.core.errors import GymwrightError
from gymwright.trl.training.plan import Plan


def check_writable(folder: Path) -> None:
    """Makes nothing, so that a run that is refused later leaves no folder."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise GymwrightError(f"cannot write in {folder}: {error.strerror}; give another --output") from error


def checkpoint_to_resume(plan: Plan) -> Path | None:
    """None for a new run, which must not overwrite an earlier one."""
    folder = plan.folder
    whole = [path for path in folder.glob("checkpoint-*") if _is_whole(path)]
    latest = max(whole, key=lambda path: (len(path.name), path.name), default=None)
    if plan.resume and latest is None:
        raise GymwrightError(f"{folder} holds no checkpoint to resume from")
    if not plan.resume and (latest or any(folder.glob("*.safetensors"))):
        raise GymwrightError(
            f"{folder} holds an earlier run; pass --resume to go on with it, or another --output"
        )
    if latest and (latest / "adapter_config.json").exists() == (plan.lora_rank is None):
        raise GymwrightError(
            f"{latest} was trained {'with' if plan.lora_rank else 'without'} --full; resume it so"
        )
    return latest


def _is_whole(checkpoint: Path) -> bool:
    """The main rank writes the trainer's state last, but a stop may find another still writing its own."""
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return False
    return all(map(zipfile.is_zipfile, checkpoint.glob("rng_state*.pth")))
