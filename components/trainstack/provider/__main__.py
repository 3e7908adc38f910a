import gc

gc.disable()  # Collecting while the imports run would add a quarter to the start-up.

from trainstack.provider.server import main  # noqa: E402

gc.freeze()
gc.enable()
main()
