/* Adds up the ranks of an MPI world. With an argument, the last rank aborts or crashes first. */
#include <signal.h>
#include <stdio.h>
#include <string.h>

#ifdef MPICH_ABI
/* MPICH's binary interface is fixed, and Debian's package of its header would install a Fortran compiler. */
enum { MPI_COMM_WORLD = 0x44000000, MPI_INT = 0x4c000405, MPI_SUM = 0x58000003 };
int MPI_Init(int *, char ***), MPI_Finalize(void), MPI_Abort(int, int);
int MPI_Comm_rank(int, int *), MPI_Comm_size(int, int *);
int MPI_Allreduce(const void *, void *, int, int, int, int);
#else
#include <mpi.h>
#endif

int main(int argc, char **argv) {
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc > 1 && rank == size - 1) {
        if (strcmp(argv[1], "abort") == 0) MPI_Abort(MPI_COMM_WORLD, 7);
        raise(SIGKILL);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("%d ranks add up to %d\n", size, sum);
    return MPI_Finalize();
}
