def pytest_configure(config):
    for name in ("benchmark", "vcr"):
        config.addinivalue_line(
            "markers", f"{name}: named by parts of langchain-tests that we import but never run"
        )
