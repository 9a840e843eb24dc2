import warnings

import pytest

from mmfruit.utils.logging import hide_upstream_syntax_warnings


@pytest.mark.parametrize(
    ("file_name", "expected_count"),
    [
        ("/venv/site-packages/mmdet/utils.py", 0),
        ("/usr/lib/dist-packages/mmengine/hub.py", 0),
        (r"C:\venv\site-packages\mmcv\image.py", 0),
        ("/home/user/mmdet/my_module.py", 1),
    ],
)
def test_only_upstream_syntax_warnings_are_hidden(file_name, expected_count):
    with warnings.catch_warnings(record=True, action="always") as records:
        hide_upstream_syntax_warnings()
        compile(r'pattern = "\d"', file_name, "exec")
    assert len(records) == expected_count
