from contextlib import nullcontext

import pytest

from gymwright.sandbox import Image, get_backend
from gymwright.sandbox.bubblewrap.backend import Bubblewrap
from gymwright.testing import SANDBOX_CHECKS, check_backend
from tests.support.engine import IMAGE

each_check = pytest.mark.parametrize("check", SANDBOX_CHECKS, ids=lambda check: check.__name__)


@each_check
async def test_both_back_ends_on_a_debian_image(backend, check):
    is_known = (backend.name, check.__name__) == ("podman", "an_images_folders_can_be_renamed")
    with pytest.raises(AssertionError, match="mv had to copy") if is_known else nullcontext():
        await check_backend(backend, Image(IMAGE), [check])


@each_check
async def test_bubblewrap_on_the_host_image(sandboxed, check):
    await check_backend(get_backend("bubblewrap"), Image(), [check])


@each_check
async def test_bubblewrap_where_it_has_to_copy(sandboxed, check):
    await check_backend(Bubblewrap(overlay=False), Image(), [check])


async def test_the_suite_notices_a_back_end_that_drops_the_limits(sandboxed):
    class Lax(Bubblewrap):
        def create_sandbox(self, spec, image):
            return super().create_sandbox(type(spec)(spec.image), image)

    with pytest.raises(AssertionError, match="the_limits_hold: output limit"):
        await check_backend(Lax(), checks=[check for check in SANDBOX_CHECKS if "limits" in check.__name__])
