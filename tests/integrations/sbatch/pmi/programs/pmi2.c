/* Uses Slurm's PMI-2 library as an MPI library would. Each node must have two ranks. */
#include <stdio.h>

int PMI2_Init(int *, int *, int *, int *), PMI2_Finalize(void), PMI2_Job_GetId(char *, int);
int PMI2_KVS_Put(const char *, const char *), PMI2_KVS_Fence(void);
int PMI2_KVS_Get(const char *, int, const char *, char *, int, int *);
int PMI2_Info_GetJobAttr(const char *, char *, int, int *), PMI2_Info_PutNodeAttr(const char *, const char *);
int PMI2_Info_GetNodeAttr(const char *, char *, int, int *, int);

int main(void) {
    int spawned, size, rank, number, found;
    char job[256], mapping[1024], key[64], value[1024], leader[1024];
    if (PMI2_Init(&spawned, &size, &rank, &number) || PMI2_Job_GetId(job, sizeof job)) return 1;
    if (PMI2_Info_GetJobAttr("PMI_process_mapping", mapping, sizeof mapping, &found) || !found) return 2;

    sprintf(value, "leader-%d", rank);
    if (rank % 2 == 0 && PMI2_Info_PutNodeAttr("leader", value)) return 3;
    if (PMI2_Info_GetNodeAttr("leader", leader, sizeof leader, &found, 1) || !found) return 4;

    sprintf(key, "key-%d", rank);
    sprintf(value, "from-%d", rank);
    if (PMI2_KVS_Put(key, value) || PMI2_KVS_Fence()) return 5;
    sprintf(key, "key-%d", (rank + 1) % size);
    if (PMI2_KVS_Get(job, -1, key, value, sizeof value, &found)) return 6;

    printf("%d of %d %s %s %s\n", rank, size, mapping, value, leader);
    return PMI2_Finalize();
}
