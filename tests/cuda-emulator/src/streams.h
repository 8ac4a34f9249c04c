// Streams, events and graphs, as tasks that depend on one another.
//
// Nothing runs until the host waits, and then the newest task that may run mostly goes first. That is
// the order least like the one in which work was submitted, so a missing dependency gives wrong results.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "cards.h"

namespace emulated {

struct Task;
using Tasks = std::vector<std::shared_ptr<Task>>;
// Gives false if the task stays open until `finish` is called for it.
using Work = std::function<bool(const std::shared_ptr<Task>&)>;

// Nominal, for the figures that show how much of a card's work can overlap.
enum Duration { INSTANT = 0, TAKES_TIME = 1 };

struct Task {
    Card* card;
    Work work;
    Duration duration;
    // The duration of the longest chain of tasks that ends with it.
    size_t path = 0;
    // Its place among all tasks, or in its graph.
    size_t number;
    size_t unmet = 0;
    bool done = false;
    Tasks dependents;
};

struct Stream;

struct Graph {
    // In the order of their capture, so that each comes after those that it depends on.
    Tasks tasks;
};

struct Capture {
    Graph graph;
    // The one that began it comes first. Empty once it has ended.
    std::vector<Stream*> streams;
    bool invalidated = false;
};

struct Stream {
    Card* card;
    // What the next task waits for.
    Tasks last;
    std::shared_ptr<Capture> capture;
    Tasks last_before_capture;

    // The works may run in any order among themselves.
    void submit_open(Duration duration, const std::vector<Work>& works);
    void submit(Duration duration, std::function<void()> action);
    void begin_capture(bool relaxed);
    Graph end_capture();
    void launch(const Graph& graph);
    // Refuses `call`, and spoils the capture, if the stream is being captured.
    void forbid_in_capture(const char* call);
};

struct Event {
    Card* card;
    bool timed;
    Tasks after;
    std::shared_ptr<Capture> capture;
    std::shared_ptr<double> milliseconds;
    // Since it was last recorded.
    bool queried = false;

    void record(Stream& stream);
    void hold_back(Stream& stream) const;
};

void finish(Task& task);

// Runs tasks until these are done, or until none can run. Gives whether they are done.
bool advance(const Tasks& tasks);
// Aborts the process where hardware would hang.
void block_on(const Card& card, const Tasks& tasks, const char* call);
void block_on_card(const Card& card, const char* call);

// For the calls that a thread may not make between beginning and ending a capture.
void forbid_while_capturing(const char* call);

}  // namespace emulated
