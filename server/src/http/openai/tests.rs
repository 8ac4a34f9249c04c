//! Tests from the JSON of a request to the text of its prompt.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use laguna_chat::{Chat, ChatError, ChatTemplate, Message};
use serde_json::value::RawValue;

use super::chat::read_chat;
use crate::http::fields::Fields;
use crate::http::options::read_prompt_options;
use crate::test_data::published_chat_data;

fn chat_from_request(body: &str) -> Chat {
    let fields = Fields::parse(body.as_bytes()).unwrap();
    read_prompt_options(&fields, read_chat(&fields).unwrap()).unwrap().chat
}

fn date() -> jiff::ZonedDateTime {
    "2001-02-03T04:05:06+00:00[+00:00]".parse().unwrap()
}

fn render(source: &str, request: &str) -> Result<String, ChatError> {
    ChatTemplate::new(source, Vec::new()).unwrap().render(&chat_from_request(request), date())
}

#[derive(serde::Deserialize)]
struct Case {
    id: String,
    request: Box<RawValue>,
    /// From the name of a template's file to what transformers makes of it.
    prompts: BTreeMap<String, String>,
}

fn cases(folder: &Path) -> Vec<Case> {
    let lines = fs::read_to_string(folder.join("render_cases.jsonl")).unwrap();
    let cases: Vec<Case> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!cases.is_empty());
    cases
}

#[test]
#[ignore = "needs LAGUNA_TEST_DATA"]
fn published_templates_render_as_in_transformers() {
    let folder = published_chat_data();
    for case in cases(&folder) {
        for (file, expected) in &case.prompts {
            let source = fs::read_to_string(folder.join(file)).unwrap();
            let mut prompt = render(&source, case.request.get()).unwrap();
            if case.id == "tool-empty-and-broken-arguments" {
                // The reference was given `{}` for the arguments that are cut short.
                let gap = if expected.contains("<tool_call>bash\n") { "\n" } else { "" };
                let value = r#"<arg_value>{"command": "git st</arg_value>"#;
                let kept = format!("<arg_key>arguments</arg_key>{gap}{value}{gap}");
                let (before, after) = prompt.split_once(&kept).unwrap();
                prompt = [before, after].concat();
            }
            assert_eq!(&prompt, expected, "{} with {file}", case.id);
        }
    }
}

#[test]
#[ignore = "needs LAGUNA_TEST_DATA"]
fn the_built_in_template_matches_the_published_one_given_a_system_message() {
    let folder = published_chat_data();
    let published = fs::read_to_string(folder.join("laguna-s-2.1.jinja")).unwrap();
    let [published, built_in] = [published.as_str(), ChatTemplate::LAGUNA]
        .map(|source| ChatTemplate::new(source, Vec::new()).unwrap());
    for case in cases(&folder) {
        for system in ["", "Be brief. "] {
            let mut chat = chat_from_request(case.request.get());
            chat.messages.insert(0, Message::text("system", system));
            let expected = published.render(&chat, date()).unwrap();
            assert_eq!(built_in.render(&chat, date()).unwrap(), expected, "{}", case.id);
        }
    }
}

#[test]
fn template_kwargs_win_over_reasoning_effort() {
    let thinks = |fields: &str| {
        let request = format!(r#"{{"messages": [{{"role": "user"}}], {fields}}}"#);
        render(ChatTemplate::LAGUNA, &request).unwrap().ends_with("<assistant><think>")
    };
    assert!(thinks(r#""reasoning_effort": "low""#));
    assert!(!thinks(r#""reasoning_effort": "none""#));
    assert!(thinks(
        r#""reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": true}"#
    ));
}

#[test]
fn two_fields_say_where_the_prompt_ends() {
    let prompt = |fields: &str| {
        let request = format!(r#"{{"messages": [{{"role": "user", "content": "So"}}]{fields}}}"#);
        render("[{{ messages[0].content }}]{{ '>' if add_generation_prompt }}", &request).unwrap()
    };
    assert_eq!(prompt(""), "[So]>");
    assert_eq!(prompt(r#", "add_generation_prompt": false"#), "[So]");
    assert_eq!(
        prompt(r#", "add_generation_prompt": false, "continue_final_message": true"#),
        "[So"
    );
}
