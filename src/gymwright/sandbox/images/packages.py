"""Installed Python distributions, for an image that is to have the same ones."""

from collections.abc import Sequence
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gymwright.sandbox.errors import ImageError


def required_by(names: Sequence[str]) -> list[metadata.Distribution]:
    """These and all they require, by name."""
    found: dict[str, metadata.Distribution] = {}
    try:
        pending, seen = [Requirement(name) for name in names], set()
        while pending:
            wanted = pending.pop()
            package = found[canonicalize_name(wanted.name)] = metadata.distribution(wanted.name)
            if str(wanted) in names and not wanted.specifier.contains(package.version, prereleases=True):
                raise ImageError(f"the image needs {wanted}, and {package.version} is installed")
            for needed in map(Requirement, package.requires or ()):
                applies = not needed.marker or any(
                    needed.marker.evaluate({"extra": e}) for e in ("", *wanted.extras)
                )
                if applies and needed not in seen:
                    seen.add(needed)
                    pending.append(needed)
    except InvalidRequirement as error:
        raise ImageError(f"not the name of a package: {' '.join(str(error).split())}") from error
    except metadata.PackageNotFoundError as error:
        raise ImageError(
            f"the host image copies {error.name} from this Python; run: pip install {error.name}"
        ) from error
    if "gymwright" in found:
        raise ImageError("the host image cannot have gymwright in it, which holds the examples' tests")
    return [found[name] for name in sorted(found)]
