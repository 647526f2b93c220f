from hostcall_client.cli import main

main()
