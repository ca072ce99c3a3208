import installs


def test_a_sibling_or_an_undeclared_framework_is_unwanted(repository):
    repository.edit("pyproject.toml", '["numpy>=2.0"]', '["numpy>=2.0", "torch>=2.13"]')
    needed = {"trainrig-toy", "numpy", "torch", "sympy"}
    assert installs.unwanted(repository.project, needed) == set()
    # matplotlib is declared, but only as an extra.
    stowaways = {"trainrig-hooks", "jax", "cupy-cuda13x", "matplotlib"}
    assert installs.unwanted(repository.project, needed | stowaways) == stowaways
