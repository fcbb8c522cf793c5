from ggufsmith.cli import start

start()
