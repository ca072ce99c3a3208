import pytest

import pages

PAGE = """\
```python
x = 6
```

<!-- not run: it needs a GPU -->
```python
raise RuntimeError
```

```python
print("answer:", x * 7, "exactly")
```

```text
answer: {} ...
```
"""


def test_output_is_compared_and_blocks_share_names(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(PAGE.format(42))
    pages.run_page(page)
    page.write_text(PAGE.format(41))
    with pytest.raises(AssertionError, match=r"page\.md:10 shows\nanswer: 41 .*\nbut prints"):
        pages.run_page(page)


def test_a_page_without_examples_does_not_pass(tmp_path):
    (page := tmp_path / "page.md").write_text("prose")
    with pytest.raises(AssertionError, match="no example"):
        pages.run_page(page)
