import newest


def test_a_dependency_that_is_held_back_or_absent_is_not_called_the_newest(repository):
    repository.edit("pyproject.toml", '"numpy>=2.0"', '"numpy>=2.0", "ml-dtypes>=0.5"')
    names = newest.dependency_names([repository.project])
    installed = [
        {"name": "ml_dtypes", "version": "0.6"},
        {"name": "numpy", "version": "2.1"},
        {"name": "pytest", "version": "9.0"},
    ]
    outdated = [{"name": "numpy", "version": "2.1", "latest_version": "2.5"}]
    assert newest.report(names, installed, outdated) == [
        "matplotlib: NOT TESTED, since the tests do not install it",
        "ml-dtypes 0.6: the newest",
        "numpy 2.1: held back, so 2.5 is NOT TESTED",
    ]
