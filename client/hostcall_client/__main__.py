"""Where the `hostcall` command starts."""

from hostcall.system import import_order


def main() -> None:
    import_order.put_own_packages_first()
    from hostcall_client import cli

    cli.main()


if __name__ == "__main__":
    main()
