from trainloop.cli import run

run()
