/* The card's memory is address space that nothing writes to. */
#include "null_gpu.h"

#include <pthread.h>
#include <sys/mman.h>

enum { PAGE = 2 << 20, MOST_BLOCKS = 1 << 16 };
struct Block {
  void *start;
  size_t size;
};
static struct Block on_card[MOST_BLOCKS], pinned[MOST_BLOCKS];
static size_t used, pinned_bytes;
size_t null_gpu_peak_pinned_bytes;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *reserve(size_t size) {
  return mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

/* Puts a block in the place of the one that begins at `start`, and returns that one's size. A free
   place begins at 0. */
static size_t replace(struct Block *blocks, void *start, struct Block block) {
  size_t size = 0;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < MOST_BLOCKS; i++) {
    if (blocks[i].start != start) continue;
    size = blocks[i].size;
    blocks[i] = block;
    break;
  }
  pthread_mutex_unlock(&lock);
  return size;
}

bool null_gpu_take(size_t bytes) {
  if (__atomic_add_fetch(&used, bytes, __ATOMIC_RELAXED) <= null_gpu_memory()) return true;
  null_gpu_give_back(bytes);
  return false;
}

void null_gpu_give_back(size_t bytes) { __atomic_sub_fetch(&used, bytes, __ATOMIC_RELAXED); }

int cudaMalloc(void **out, size_t size) {
  if (!null_gpu_take(size)) return cudaErrorMemoryAllocation;
  *out = reserve(size);
  replace(on_card, 0, (struct Block){*out, size});
  return 0;
}

int cudaFree(void *start) {
  size_t size = replace(on_card, start, (struct Block){0});
  munmap(start, size);
  null_gpu_give_back(size);
  return 0;
}

int cudaMemGetInfo(size_t *free, size_t *total) {
  *total = null_gpu_memory();
  *free = *total - used;
  return 0;
}

int cudaHostRegister(void *start, size_t size) {
  replace(pinned, 0, (struct Block){start, size});
  size_t total = __atomic_add_fetch(&pinned_bytes, size, __ATOMIC_RELAXED);
  if (total > null_gpu_peak_pinned_bytes) null_gpu_peak_pinned_bytes = total;
  return 0;
}

static size_t unpin(void *start) {
  size_t size = replace(pinned, start, (struct Block){0});
  __atomic_sub_fetch(&pinned_bytes, size, __ATOMIC_RELAXED);
  return size;
}

int cudaHostUnregister(void *start) {
  unpin(start);
  return 0;
}

int cudaHostAlloc(void **out, size_t size) {
  *out = reserve(size);
  return cudaHostRegister(*out, size);
}

int cudaFreeHost(void *start) {
  munmap(start, unpin(start));
  return 0;
}

/* Expandable segments use the next four. An allocation's handle is its size. */
CUresult cuMemAddressReserve(CUdeviceptr *out, size_t size, size_t alignment, CUdeviceptr at,
                             unsigned long long flags) {
  *out = ((CUdeviceptr)reserve(size + PAGE) / PAGE + 1) * PAGE;
  return 0;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  if (!null_gpu_take(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *out = size;
  return 0;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle size) {
  null_gpu_give_back(size);
  return 0;
}

CUresult cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
  *out = PAGE;
  return 0;
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute which, CUdeviceptr at) {
  *(CUdeviceptr *)out = at;
  return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *at) {
  *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  return cuCtxGetDevice(&out->device);
}

/* The host reads zeros. Expert parallelism sizes its tensors by a list that it reads, so int64
   lists of one chosen length have a chosen value. */
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, void *stream) {
  null_gpu_note(kind == cudaMemcpyDeviceToDevice ? COPY : HOST_COPY, stream, size);
  if (kind == cudaMemcpyDeviceToHost) {
    memset(to, 0, size);
    size_t length = setting("NULL_GPU_LIST_LENGTH", 0);
    for (size_t i = 0; size == length * sizeof(int64_t) && i < length; i++)
      ((int64_t *)to)[i] = setting(i % 2 ? "NULL_GPU_LIST_ODD" : "NULL_GPU_LIST_EVEN", 0);
  }
  return count(KERNELS, kind == cudaMemcpyDeviceToDevice);
}

int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
  cudaMemcpyAsync(to, from, size, kind, 0);
  count(WAITS, 1);
  return null_gpu_note(SYNC_STREAM, 0, 0);
}

/* It moves as many bytes as a copy of half the size. */
int cudaMemsetAsync(void *to, int value, size_t size, void *stream) {
  return null_gpu_note(COPY, stream, size / 2);
}
