"""Usage: python -m benchmarks [MEASURE ...]"""

from .measures import main

if __name__ == "__main__":
    main()
