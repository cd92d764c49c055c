from gpufs.cli import app

app(prog_name="gpufs")
