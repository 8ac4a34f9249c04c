#include "streams.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "grid.h"
#include "links.h"
#include "random.h"

namespace emulated {
namespace {

// A kernel may nap this often, with nothing changing, before a blocking call counts as a hang.
constexpr int MOST_IDLE_NAPS = 256;

size_t submitted, finished;
size_t unfinished[CARDS];
// By number.
auto& runnable = *new std::map<size_t, std::shared_ptr<Task>>;
thread_local std::vector<std::shared_ptr<Capture>> strict_captures;

std::shared_ptr<Task> add_task(Card* card, const Work& work, Duration duration, const Tasks& after, Graph* graph) {
    auto task = std::make_shared<Task>();
    task->card = card, task->work = work, task->duration = duration;
    task->number = graph ? graph->tasks.size() : submitted++;
    for (auto& earlier : after) {
        if (!earlier->done) earlier->dependents.push_back(task), task->unmet++;
        task->path = std::max(task->path, earlier->path);
    }
    task->path += duration;
    if (graph) {
        graph->tasks.push_back(task);
    } else {
        unfinished[card->id()]++;
        card->work += duration, card->longest_path = std::max(card->longest_path, task->path);
        if (!task->unmet) runnable[task->number] = task;
    }
    return task;
}

bool run_one() {
    if ((runnable.empty() || one_in(2)) && step_some_grid()) return true;
    if (runnable.empty()) return false;
    size_t from_newest = one_in(8) ? random_below(runnable.size()) : 0;
    std::shared_ptr<Task> task = runnable.extract(std::prev(runnable.end(), 1 + from_newest)).mapped();
    if (task->card->failure || task->card->stalled) return true;
    try {
        if (task->work(task) && !task->card->failure) finish(*task);
    } catch (Status) {
        task->card->fail(ILLEGAL_ADDRESS, "its work uses memory that has been freed");
    }
    return true;
}

// Runs tasks until `done`, or until all naps have ended `idle_naps` times in a row to no effect.
template <class Done>
bool run_until(Done done, int idle_naps) {
    auto progress = [] { return finished + delivered_words; };
    bool ran = false;
    for (int idle = 0;; idle++) {
        size_t before = progress();
        while (!done() && run_one()) ran = true;
        if (progress() != before) idle = 0;
        if (done() || idle == idle_naps || !wake_grids()) break;
    }
    if (ran) write_report();
    return done();
}

bool are_done(const Tasks& tasks) {
    return std::all_of(tasks.begin(), tasks.end(), [](auto& task) { return task->done; });
}

[[noreturn]] void hang(const Card& card, const char* call) {
    fprintf(stderr, "emulated CUDA: %s on card %d would hang\n", call, card.id());
    abort();
}

[[noreturn]] void spoil(Capture& capture, Status status, const char* what) {
    capture.invalidated = true;
    refuse(status, "%s is illegal during graph capture", what);
}

bool contains(const Tasks& tasks, const std::shared_ptr<Task>& task) {
    return std::find(tasks.begin(), tasks.end(), task) != tasks.end();
}

}  // namespace

void Stream::submit_open(Duration duration, const std::vector<Work>& works) {
    card->check();
    if (capture && capture->invalidated) throw CAPTURE_INVALIDATED;
    Tasks added;
    for (const Work& work : works)
        added.push_back(add_task(card, work, duration, last, capture ? &capture->graph : nullptr));
    last = added;
}

void Stream::submit(Duration duration, std::function<void()> action) {
    submit_open(duration, {[action](auto&) { return action(), true; }});
}

void Stream::begin_capture(bool relaxed) {
    if (capture) refuse(ILLEGAL_STATE, "the stream is already being captured");
    capture = std::make_shared<Capture>();
    capture->streams = {this};
    last_before_capture = std::move(last), last.clear();
    if (!relaxed) strict_captures.push_back(capture);
}

Graph Stream::end_capture() {
    if (!capture || capture->streams[0] != this)
        refuse(ILLEGAL_STATE, "a capture must end on the stream that began it");
    std::shared_ptr<Capture> ended = capture;
    bool joined = true;
    for (auto& task : ended->graph.tasks) joined &= !task->dependents.empty() || contains(last, task);
    for (Stream* stream : ended->streams)
        stream->last = std::move(stream->last_before_capture), stream->capture = nullptr;
    ended->streams.clear();
    std::erase(strict_captures, ended);
    if (ended->invalidated) throw CAPTURE_INVALIDATED;
    if (!joined) refuse(CAPTURE_UNJOINED, "a captured stream was not joined to the first");
    return std::move(ended->graph);
}

void Stream::launch(const Graph& graph) {
    forbid_in_capture("cuGraphLaunch");
    std::vector<Tasks> after(graph.tasks.size());
    Tasks ends;
    for (auto& captured : graph.tasks) {
        const Tasks& earlier = captured->unmet ? after[captured->number] : last;
        auto task = add_task(captured->card, captured->work, captured->duration, earlier, nullptr);
        for (auto& dependent : captured->dependents) after[dependent->number].push_back(task);
        if (captured->dependents.empty()) ends.push_back(task);
    }
    if (!ends.empty()) last = ends;
    card->graph_launches++;
}

void Stream::forbid_in_capture(const char* call) {
    if (capture) spoil(*capture, CAPTURE_UNSUPPORTED, call);
}

void Event::record(Stream& stream) {
    if (stream.card != card) refuse(INVALID_HANDLE, "an event is recorded on another card's stream");
    milliseconds = std::make_shared<double>();
    if (!stream.capture)
        stream.submit(INSTANT, [stamp = milliseconds] {
            auto now = std::chrono::steady_clock::now().time_since_epoch();
            *stamp = std::chrono::duration<double, std::milli>(now).count();
        });
    after = stream.last, capture = stream.capture, queried = false;
}

void Event::hold_back(Stream& stream) const {
    stream.card->check();
    if (stream.capture && !capture && milliseconds)
        spoil(*stream.capture, CAPTURE_ISOLATION, "waiting for an event from outside the graph");
    if (capture && capture->streams.empty())
        refuse(INVALID_VALUE, "the event was last recorded in a capture that has ended");
    if (capture && stream.capture && stream.capture != capture)
        spoil(*stream.capture, CAPTURE_MERGE, "waiting for an event from another graph");
    if (capture && !stream.capture) {
        stream.capture = capture, capture->streams.push_back(&stream);
        stream.last_before_capture = std::move(stream.last), stream.last.clear();
    }
    for (auto& task : after)
        if (!contains(stream.last, task)) stream.last.push_back(task);
}

void finish(Task& task) {
    task.done = true, finished++, unfinished[task.card->id()]--;
    for (auto& dependent : task.dependents)
        if (--dependent->unmet == 0) runnable[dependent->number] = dependent;
    task.dependents.clear();
}

bool advance(const Tasks& tasks) {
    return run_until([&] { return are_done(tasks); }, 1);
}

void block_on(const Card& card, const Tasks& tasks, const char* call) {
    bool done = run_until([&] { return are_done(tasks); }, MOST_IDLE_NAPS);
    card.check();
    if (!done) hang(card, call);
}

void block_on_card(const Card& card, const char* call) {
    bool done = run_until([&] { return !unfinished[card.id()]; }, MOST_IDLE_NAPS);
    card.check();
    if (!done) hang(card, call);
}

void forbid_while_capturing(const char* call) {
    if (!strict_captures.empty()) spoil(*strict_captures.back(), CAPTURE_UNSUPPORTED, call);
}

}  // namespace emulated
