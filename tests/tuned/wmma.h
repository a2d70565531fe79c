// Tensor cores as CUDA documents them, for one thread that stands for its whole warp.
#include <type_traits>
#define __global__
#define __launch_bounds__(threads)
using half = _Float16;
struct { int x, y; } blockIdx, threadIdx;

namespace nvcuda::wmma {
struct accumulator; struct matrix_a; struct matrix_b; struct row_major; struct col_major;
namespace experimental::precision { struct s4; }
enum { mem_row_major };

template <class Use, int M, int N, int K, class T, class Order = row_major> struct fragment {
  static constexpr int rows = std::is_same_v<Use, matrix_b> ? K : M;
  static constexpr int columns = std::is_same_v<Use, matrix_a> ? K : N;
  double at[rows][columns];
  void load(const void* memory, int apart) {
    for (int i = 0; i < rows; ++i) for (int j = 0; j < columns; ++j) {
      int index = std::is_same_v<Order, row_major> ? i * apart + j : j * apart + i;
      if constexpr (std::is_same_v<T, experimental::precision::s4>)
        at[i][j] = (signed char)(((const char*)memory)[index / 2] << (index % 2 ? 0 : 4)) >> 4;
      else
        at[i][j] = ((const T*)memory)[index];
    }
  }
};

template <class F> void fill_fragment(F& f, double value) {
  for (auto& row : f.at) for (auto& element : row) element = value;
}
template <class F> void load_matrix_sync(F& f, const void* memory, int apart) {
  if ((unsigned long)memory % 32) __builtin_trap();
  f.load(memory, apart);
}
template <class C, class A, class B> void mma_sync(C& d, A& a, B& b, C& c) {
  for (int i = 0; i < C::rows; ++i) for (int j = 0; j < C::columns; ++j) {
    double sum = c.at[i][j];
    for (int k = 0; k < A::columns; ++k) sum += a.at[i][k] * b.at[k][j];
    d.at[i][j] = sum;
  }
}
template <class T, class F> void store_matrix_sync(T* memory, F& f, int apart, int) {
  if ((unsigned long)memory % 32) __builtin_trap();
  for (int i = 0; i < F::rows; ++i) for (int j = 0; j < F::columns; ++j)
    memory[i * apart + j] = f.at[i][j];
}
}
