def main() -> None:
    try:
        from .cli import app  # here, so that a Ctrl-C during the imports is caught too

        app(prog_name="ridgeline")
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
