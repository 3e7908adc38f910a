from trainstack.provider.server import main

main()
