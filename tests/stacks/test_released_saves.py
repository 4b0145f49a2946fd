"""What release 0.1.0 saved still resumes, by a program that follows its docs and by one with no glue."""

import shutil
from pathlib import Path

import pytest

from tests.format.samples import assert_same_bits
from tests.stacks.language import assert_is_x, reference
from tests.stacks.released_routes import ROUTES, STEPS, follow_route


@pytest.mark.parametrize("name", ROUTES)
def test_it_resumes(ranks, tmp_path, name):
    shutil.copytree(Path(__file__).parent / "released" / name, tmp_path / name)
    as_documented, without_glue = (ranks(2).run(follow_route, name, tmp_path, True, glue)[0] for glue in (True, False))
    assert_is_x(as_documented, reference((0.01,) * STEPS, clip=0)[STEPS], name.split("-")[-1])
    assert_same_bits(without_glue, as_documented)
