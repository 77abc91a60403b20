#!/usr/bin/env python3
# fmt: off
#SBATCH --export=KEPT,SET=given,PATH
#SBATCH --chdir=sub --output=old.txt --open-mode=append
#SBATCH --input=old.in
import os
import sys

print([os.environ.get(name) for name in ("KEPT", "SET", "DROPPED")], os.path.basename(os.getcwd()))
print(sys.argv[1:], sys.stdin.read())
