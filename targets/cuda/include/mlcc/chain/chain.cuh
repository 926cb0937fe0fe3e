// Several layers in one block, with what lies between them in shared memory.
//
//   Source   a GEMM, or the staging of an input: a slice of the channels, for all the points that the tile needs
//   Window   a stencil over that slice, or void
//   Second   a GEMM whose left operand is all the slices, or void
//
// The GEMMs are the ordinary mma.sync kernel, whose batch is the tile. Their buffers that stay on chip are further
// members of Config::Local. With no Second the slices are independent, and each has a block of its own.
#pragma once
#include <mlcc/chain/stencil.cuh>
#include <mlcc/gemm/mma.cuh>

namespace mlcc {

template <class Link> constexpr bool has_link = true;
template <> constexpr bool has_link<void> = false;

// Only the first link waits, and only the whole chain is done.
template <class Hooks> struct LinkHooks {
  Hooks& chain;
  bool is_first;
  DEVICE void wait_inputs() const {
    if (is_first) chain.wait_inputs();
  }
  DEVICE void signal_done() const {}
};

template <class Config, class Source, class Window, class Second> struct Chain {
  template <class Parameters, class Hooks>
  static DEVICE void run(const Parameters& given, int block, unsigned char* shared, Hooks& hooks) {
    constexpr int THREADS = Config::THREADS, OWN_SLICES = has_link<Second> ? Config::SLICES : 1;
    const auto p = Config::local(given, shared);
    unsigned char* const rings = shared + Config::KEPT_BYTES;
    const int first = block * OWN_SLICES, tile = quotient(first, Config::SLICES);

    if constexpr (has_link<Second>) {  // Its operand's padding meets zero weights, but must not be NaN.
      for (int word = threadIdx.x; word < Config::HIDDEN_BYTES / 16; word += THREADS)
        reinterpret_cast<uint4*>(shared)[word] = {};
      sync_threads<THREADS>();
    }
    UNROLL(1) for (int piece = first; piece < first + OWN_SLICES; ++piece) {
      LinkHooks<Hooks> own{hooks, piece == first};
      if constexpr (has_link<Window>) {
        const int slice = piece - tile * Config::SLICES;
        Window window(p, slice);
        Source::run(p, piece, rings, own);
        sync_threads<THREADS>();
        window.run(p, tile, slice);
      } else {
        Source::run(p, piece, rings, own);
      }
      if constexpr (has_link<Second>) sync_threads<THREADS>();
    }
    if constexpr (has_link<Second>) {
      UNROLL(1) for (int piece = 0; piece < Config::COLUMN_TILES; ++piece) {
        LinkHooks<Hooks> own{hooks, false};
        Second::run(p, tile * Config::COLUMN_TILES + piece, rings, own);
        sync_threads<THREADS>();
      }
    }
    hooks.signal_done();
  }
};

}  // namespace mlcc
