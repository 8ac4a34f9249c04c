use eframe::egui::{Key, Theme};
use egui_kittest::kittest::Queryable;
use laguna_runtime::trace::{
    Arrival, Change, Event, ExpertCache, Header, Model, Reader, Residents, Step,
};

use super::{Window, small_run, viewer_of};

/// The recording that pins the format, whose numbers are small enough to work out by hand.
fn version_1() -> impl Iterator<Item = Event> {
    let text = include_bytes!("../../../runtime/src/trace/version-1.jsonl");
    Reader::new(&text[..]).map(Result::unwrap)
}

#[test]
fn each_panel_shows_the_numbers_of_the_trace() {
    let mut window = Window::open(&viewer_of(version_1()));
    window.expect("Read 2 tokens of the prompt.");
    window.click("Next step");
    for text in [
        "2 steps missed",
        "gap token […]",
        "correction token \u{3008}",
        "1 of 2 drafts accepted. It broke at draft 2: the target chose “\\x88” over “a”. That was \
         the drafter's number 3. The request reached its limit.",
        "draft count 2, expected to be fastest",
        "The drafter proposed “a” (id 1) at 50.0%.\nThe target chose “\\x88” (id 4) at 80.0%.",
        "Position 3: computed, and thrown away.",
        // Five more tokens, three of them in lost steps, between the ends at 0.522 s and 0.641 s.
        "42.0 tokens per second",
        "2.00 tokens per verify",
        "50% drafts accepted",
        "4.00 experts per layer",
        "Draft 1: 1 of 1 accepted",
        "Draft 2: 0 of 1 accepted",
        "1 row: 2.00 of 4 experts",
        "3 rows: 4.00 of 4 experts",
    ] {
        window.expect(text);
    }
    window.click("Acceptance");
    window.expect("reasoning: 2.00 tokens");
    window.expect("1 of 2 drafts accepted (50%)");
    window.expect("tool call: none yet");
    window.click("Time");
    window.expect("verify: 10.0 ms  (62%)");
    window.expect("experts ×1: 9.00 ms  (100%)");
    window.expect("Draft count 2: 2.40 tokens in 15.0 ms");
    window.click("Plan");
    window.expect("experts in layers.1.mlp: norm + linear");
    window.0.get_by_label("Filter").focus();
    window.0.get_by_label("Filter").type_text("attention");
    window.settle();
    assert!(!window.has("experts in layers.1.mlp"));
}

#[test]
fn a_version_1_recording_has_all_its_steps_and_calls_the_rest_unknown() {
    let mut window = Window::open(&viewer_of(version_1()));
    window.click("Newest step");
    window.click("Timeline");
    for text in [
        "step 2 of 2",
        "It reached its limit after at least 141 ms, and generated 6; first token after an unknown time",
        "Its id and its wait in the queue are unknown.",
        "Its prompt has 2 tokens; how many were cached is unknown.",
        "103 ms (73%): steps that are not in the recording",
        "22.0 ms (16%): its own prefill",
        "16.0 ms (11%): its own decode",
    ] {
        window.expect(text);
    }
}

#[test]
fn the_heat_map_tells_which_experts_were_on_the_card() {
    let offloaded = version_1().map(|mut event| {
        if let Event::Step(step) = &mut event {
            let resident = vec![Residents::of(&[true, false, true, true])];
            step.experts = Some(ExpertCache { hits: 3, misses: 1, copied_bytes: 64, resident });
        }
        event
    });
    let mut window = Window::open(&viewer_of(offloaded));
    window.click("Next step");
    window.expect("in host memory: 1 of 4");
    let map = window.0.get_by_label("Heat map").rect();
    for (across, text) in [(0.1, "was on the card as"), (0.4, "was only in host memory")] {
        window.0.hover_at(map.lerp_inside([across, 0.1]));
        window.0.run_steps(100);
        window.expect(text);
    }
}

#[test]
fn drafts_that_were_not_verified_are_not_called_none() {
    let unverified = version_1().map(|mut event| {
        if let Event::Step(step) = &mut event {
            step.sequences[0].choices.truncate(1);
        }
        event
    });
    let mut window = Window::open(&viewer_of(unverified));
    window.click("Next step");
    window.expect("2 drafts made, and none verified.");
}

#[test]
fn a_look_up_draft_says_where_it_came_from() {
    let looked_up = version_1().map(|mut event| {
        if let Event::Step(step) = &mut event {
            let drafts = step.sequences.iter_mut().flat_map(|sequence| &mut sequence.drafts);
            drafts.skip(1).for_each(|draft| draft.matched = Some(9));
        }
        event
    });
    let mut window = Window::open(&viewer_of(looked_up));
    window.click("Next step");
    window.expect("over “a”. The 9 tokens before it had come earlier too.");
    window.expect("Position 1: accepted.\nThe drafter proposed");
    window.expect("Position 2: refused, and corrected.\nLook-up proposed “a” (id 1)");
}

#[test]
fn the_heat_map_tells_a_cells_rows_and_the_selected_tokens_weight() {
    let mut window = Window::open(&viewer_of(version_1()));
    window.click("Next step");
    window.click("Experts");
    window.expect("read 4.00");
    window.click("correction token \u{3008}");
    window.click("All steps");
    window.expect("an even share of the rows");
    let map = window.0.get_by_label("Heat map").rect();
    window.0.hover_at(map.lerp_inside([0.1, 0.5]));
    window.0.run_steps(80);
    window.expect(
        "Layer 1, expert 0\nThis step: 2 rows\nAll steps: 3 rows, 1.20 times an even share\n\
         Weight for the selected token: 0.50",
    );
}

#[test]
fn the_transport_plays_pauses_steps_and_scrubs() {
    let mut window = Window::open(&viewer_of(small_run(40)));
    window.0.run_steps(100);
    window.click("Pause");
    let paused = window.cursor();
    assert!((3..=5).contains(&paused), "three steps a second, but at {paused} after one");
    window.0.run_steps(50);
    window.click("Next step");
    assert_eq!(window.cursor(), paused + 1);
    for _ in 0..2 {
        window.0.key_press(Key::ArrowLeft);
        window.settle();
    }
    assert_eq!(window.cursor(), paused - 1);
    window.scrub_to(20);
    window.expect("step 21 of 40");

    window.click("Pace");
    window.click("real time");
    window.click("Play");
    window.0.run_steps(40);
    window.expect("step 40 of 40");
    window.scrub_to(0);
    window.click("Newest step");
    assert_eq!(window.cursor(), 39);
}

#[test]
fn a_token_selects_its_step_and_the_picker_its_request() {
    let viewer = viewer_of(small_run(40));
    let mut window = Window::open(&viewer);
    window.click("Newest step");
    window.click("Request");
    window.click("#0  Write a function for Fibonacci numbers.");
    window.expect("The request ended.");
    window.expect("given token \u{3008}|EOS|\u{3009}");

    let token = {
        let state = viewer.feed.lock();
        let request = state.recording.as_ref().unwrap().request(0).unwrap();
        let index = (0..).find(|&index| request.text.text_of(index) == " avoids").unwrap();
        request.text.tokens[index]
    };
    assert!(token.step < window.cursor());
    window.0.get_by_label_contains("token avoids").click();
    window.settle();
    let playback = &window.0.state().playback;
    assert_eq!((playback.cursor, playback.column), (token.step, token.column));
    window.expect("the path that led to “·avoids”");

    window.0.get_by_label_contains("Position 16:").click();
    window.settle();
    assert_eq!(window.0.state().playback.column, 15);
    window.click("Light");
    assert_eq!(window.0.ctx.theme(), Theme::Light);
}

#[test]
fn a_trace_that_contradicts_itself_is_shown_as_far_as_it_can_be() {
    let faults: [fn(&mut Step); 12] = [
        |step| step.sequences.clear(),
        |step| step.sequences[0].accepted = u32::MAX,
        |step| step.sequences[0].emitted = u32::MAX,
        |step| step.sequences[0].drafts.clear(),
        |step| step.sequences[0].choices.clear(),
        |step| step.sequences[0].routes[1].experts[0] = 16,
        |step| step.sequences[0].routes[0].weights.clear(),
        |step| (step.sequences[0].position, step.index) = (u32::MAX, u64::MAX),
        |step| step.time = -1.0,
        |step| {
            let arrival = Some(Arrival { time: 1e300, id: Some("é".into()), prompt_length: 0 });
            let cached = Some(u32::MAX);
            step.changes = [0, 7]
                .map(|request| Change {
                    request,
                    cached,
                    arrival: arrival.clone(),
                    ..Change::default()
                })
                .into();
        },
        |step| (step.time, step.overhead) = (f64::MAX, f32::MIN),
        |step| (step.passes[0].plan, step.seconds) = (9, Default::default()),
    ];
    let mut events: Vec<_> = small_run(faults.len() + 1).collect();
    for (event, fault) in events[2..].iter_mut().zip(faults) {
        let Event::Step(step) = event else { unreachable!() };
        fault(step);
    }
    let mut window = Window::open(&viewer_of(events.clone()));
    for step in 1..=faults.len() {
        window.scrub_to(step);
        window.visit_every_tab();
        window.expect(&format!("step {} of 13", step + 1));
    }

    let target = Model { sparse_layers: vec![0], experts: u32::MAX, ..Model::default() };
    events[0] = Event::Header(Box::new(Header { target, ..Header::default() }));
    let mut window = Window::open(&viewer_of(events));
    window.visit_every_tab();
    window.expect("This model has no experts.");
    window.expect("given token [1]");
}
