"""`gpufs bench`: what gpufs does on this machine, each figure beside a ceiling and peers from the same run."""
