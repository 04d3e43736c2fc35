import sys

from yolo_fast.cli import main

if __name__ == "__main__":
    sys.exit(main())
