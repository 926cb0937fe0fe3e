#include "peers.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "seeds.h"
#include "stored_weights.h"
#include "transport.h"

namespace mlcc {
namespace {

constexpr double DEFAULT_SECONDS = 60;
constexpr int NO_TICKET = -1;

struct Greeting {
  char digest[DIGEST_BYTES];
  uint64_t seed;
};

double seconds_of_patience() {
  const char* text = std::getenv("MLCC_TIMEOUT");
  if (!text || !*text) return DEFAULT_SECONDS;
  char* end;
  const double seconds = std::strtod(text, &end);
  if (*end || !(seconds > 0)) fail(MLCC_INVALID_ARGUMENT, "MLCC_TIMEOUT is '%s', but must be seconds above 0", text);
  return seconds;
}

}  // namespace

Peers::Peers(const mlcc_transport* transport) {
  const mlcc_rank_info& own = description.rank;
  check_transport(transport, own.ranks);
  if (own.ranks == 1) return;
  if (transport->rank != own.rank) fail(MLCC_INVALID_ARGUMENT, "this code is rank %d's", own.rank);
  transport_ = *transport;
  patience_ = std::chrono::duration<double>(seconds_of_patience());

  std::vector<Greeting> greetings(own.ranks);
  std::memcpy(greetings[own.rank].digest, own_digest(), DIGEST_BYTES);
  greetings[own.rank].seed = fresh_seed();
  gather(greetings.data(), sizeof(Greeting));
  for (int rank = 0; rank < own.ranks; ++rank)
    if (std::memcmp(greetings[rank].digest, own_digest(), DIGEST_BYTES))
      fail(MLCC_RANK_ERROR, "rank %d has another build of the model than rank %d: give all the same", rank, own.rank);
  seed_ = greetings[0].seed;

  for (int group = 0; group < MLCC_GROUPS; ++group)
    check(transport_.form_group(transport_.user, group, description.colours[group]), "forming a group");
}

uint64_t Peers::next_seed() { return description.rank.ranks == 1 ? fresh_seed() : seed_++; }

void Peers::gather(void* parts, size_t bytes) {
  auto part_of = [&](int rank) { return static_cast<char*>(parts) + rank * bytes; };
  std::vector<mlcc_message> messages;
  for (int rank = 0; rank < transport_.ranks; ++rank) {
    if (rank == transport_.rank) continue;
    messages.push_back({MLCC_RECEIVE, rank, MLCC_UINT8, part_of(rank), bytes, bytes});
    messages.push_back({MLCC_SEND, rank, MLCC_UINT8, part_of(transport_.rank), bytes, bytes});
  }
  start(NO_TICKET, messages);
  wait(NO_TICKET);
}

void Peers::start(int ticket, const std::vector<mlcc_message>& messages) {
  check_in_step();
  if (messages.empty()) return;
  check(transport_.start(transport_.user, messages.data(), messages.size()), "starting an exchange");
  under_way_.push_back(ticket);
}

void Peers::wait(int ticket) {
  for (; std::count(under_way_.begin(), under_way_.end(), ticket); under_way_.pop_front())
    poll([&] {
      int done = 0;
      check(transport_.test(transport_.user, &done), "an exchange");
      return done;
    });
}

void Peers::check(int status, const char* doing) {
  if (!status) return;
  is_in_step_ = false;
  fail(MLCC_RANK_ERROR, "%s failed on rank %d, with the transport's status %d: another rank may have died, or got "
       "inputs of other sizes", doing, transport_.rank, status);
}

void Peers::check_in_step() const {
  if (!is_in_step_) fail(MLCC_RANK_ERROR, "an earlier exchange has failed: start all the ranks again");
}

void Peers::give_up() const {
  fail(MLCC_RANK_ERROR, "rank %d has waited for %g seconds, so another has died or hangs. If that is only slow, raise "
       "MLCC_TIMEOUT", transport_.rank, patience_.count());
}

}  // namespace mlcc
