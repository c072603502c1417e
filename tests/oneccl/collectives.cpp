// The real oneCCL on CPU buffers. As a program it checks one all-reduce, with rank 0's address
// in the file that its argument names. As a library it serves xccl_stand_in.py.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "oneapi/ccl.hpp"

static ccl::shared_ptr_class<ccl::kvs>* store;
static ccl::communicator* world;
static const auto FLOAT = ccl::datatype::float32;
static const auto SUM = ccl::reduction::sum;

extern "C" {
extern const int ADDRESS_BYTES = sizeof(ccl::kvs::address_type);

void listen_at(char* address) {
  ccl::init();
  store = new auto(ccl::create_main_kvs());
  std::memcpy(address, (*store)->get_address().data(), ADDRESS_BYTES);
}

void join(int rank, int size, const char* address) {
  if (rank) {
    ccl::init();
    ccl::kvs::address_type first;
    std::memcpy(first.data(), address, ADDRESS_BYTES);
    store = new auto(ccl::create_kvs(first));
  }
  world = new auto(ccl::create_communicator(size, rank, *store));
}

void all_reduce(void* data, size_t count) {
  ccl::allreduce(data, data, count, FLOAT, SUM, *world).wait();
}

void all_gather(void* own, void* all, size_t count) {
  ccl::allgather(own, all, count, FLOAT, *world).wait();
}

void reduce_scatter(void* all, void* own, size_t count) {
  ccl::reduce_scatter(all, own, count, FLOAT, SUM, *world).wait();
}

void broadcast(void* data, size_t count, int root) {
  ccl::broadcast(data, count, FLOAT, root, *world).wait();
}
}

int main(int, char** arguments) {
  int rank = std::atoi(std::getenv("RANK")), size = std::atoi(std::getenv("WORLD_SIZE"));
  std::string file = arguments[1];
  char address[ADDRESS_BYTES];
  if (rank == 0) {
    listen_at(address);
    std::ofstream(file + ".new").write(address, ADDRESS_BYTES);
    std::rename((file + ".new").c_str(), file.c_str());
  }
  while (!std::ifstream(file).read(address, ADDRESS_BYTES)) usleep(10000);
  join(rank, size, address);
  std::vector<float> data(1000, rank + 1);
  all_reduce(data.data(), data.size());
  std::printf("sum %g %g\n", data.front(), data.back());
  delete world;
}
