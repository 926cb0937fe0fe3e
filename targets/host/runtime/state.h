// What a context keeps from one run to the next: tensors in its arena, their sizes, and the length of each row.
//
// Outside its present shape, a tensor's room holds zeros. All rows of a tensor that is appended to end at the same
// place, so a shorter one has padding in front. The rows of one that is written by index all start at 0.
#pragma once
#include "boxes.h"
#include "ports.h"

namespace mlcc {

class State {
 public:
  State(Ports& ports, char* arena, Mover& mover);

  // `Ports::take_steps`, after which the state has the sizes that the run gave it.
  template <class Steps> void take_steps(Steps steps) {
    check_room();
    ports_.take_steps([&](int64_t* sizes) {
      steps(sizes);
      tables().following(sizes, following_.data());
    });
    if (!is_held_) advance();
  }

  // While one of these lives, each run repeats the same step.
  class Hold {
   public:
    explicit Hold(State& state) : state_(state) { state_.is_held_ = true; }
    ~Hold() { state_.is_held_ = false; }

   private:
    State& state_;
  };

  int64_t length() const { return tables().length < 0 ? 0 : size(tables().length); }
  int64_t rows() const;
  int64_t row_length(int64_t row) const;
  Extents shape(int tensor) const;

  void reset();
  void truncate(int64_t length);
  void copy_from(const State& source);
  void reset_row(int64_t row);
  void copy_row(int64_t row, const State& source, int64_t source_row);
  void read(int tensor, void* host) const;
  void write(int tensor, const int64_t* shape, const void* host);

  static const StateTables& tables() { return description.state; }

 private:
  static bool is_own(int size) { return size >= description.info.dimension_count; }
  int64_t size(int index) const { return is_own(index) || is_empty_ ? ports_.sizes()[index] : held_[index]; }
  Corner corner(int tensor) const;
  Extents row_box(int tensor, Corner& start, int64_t row) const;

  void check_room() const;
  void check_rows(int64_t row, int64_t rows) const;
  void advance();
  void fill();
  void resize(int size, int64_t value);
  void clear_row(int64_t row);
  void fit_length();

  Ports& ports_;
  char* arena_;
  Mover& mover_;
  Extents held_;  // the caller's dimensions, as the state has them
  Extents following_, row_lengths_;
  bool is_empty_ = true, is_held_ = false;
};

}  // namespace mlcc
