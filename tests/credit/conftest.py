from tests.cli.test_commands import hedgerow  # noqa: F401
