"""Times Ladle against its peers on the CPU, and writes a stamped result file."""

from benchmarks.runner import main

if __name__ == "__main__":
    main("cpu", "CPU_PARTS", __doc__, limit_s=3600)
