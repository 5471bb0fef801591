import importlib.util


def main() -> None:
    """The SDK's wheel has no `cli`, and offers only the commands that it needs."""
    has_cli = importlib.util.find_spec("pooldeck.cli") is not None
    importlib.import_module("pooldeck.cli.main" if has_cli else "pooldeck.sdk.commands").main()


if __name__ == "__main__":
    main()
