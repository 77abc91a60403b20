import sys

from dibs.integrations.slurm.main import main

main(sys.argv[1], sys.argv[2:])
