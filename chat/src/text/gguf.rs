//! The `tokenizer.json` that a GGUF's vocabulary was converted from, made again.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

/// The values of `tokenizer.ggml.token_type`.
const NORMAL: i64 = 1;
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;

/// SentencePiece's own pieces are at most 16 characters.
const MAX_PIECE_BYTES: usize = 256;

/// A key of the header, if it is there.
pub(super) fn get<'a, T: Deserialize<'a>>(
    keys: &'a Map<String, Value>,
    key: &str,
) -> Result<Option<T>, String> {
    let value = keys.get(key).map(T::deserialize).transpose();
    value.map_err(|error| format!("`{key}` is malformed: {error}"))
}

/// The keys under `tokenizer.ggml.`.
pub(super) struct Vocabulary<'a> {
    keys: &'a Map<String, Value>,
    tokens: Vec<&'a str>,
    types: Vec<i64>,
}

impl<'a> Vocabulary<'a> {
    pub(super) fn new(keys: &'a Map<String, Value>) -> Result<Self, String> {
        let mut all = Self { keys, tokens: Vec::new(), types: Vec::new() };
        all.tokens = all.require("tokens")?;
        all.types = all.for_each_token("token_type", NORMAL)?;
        Ok(all)
    }

    fn get<T: Deserialize<'a>>(&self, key: &str) -> Result<Option<T>, String> {
        get(self.keys, &format!("tokenizer.ggml.{key}"))
    }

    fn require<T: Deserialize<'a>>(&self, key: &str) -> Result<T, String> {
        self.get(key)?.ok_or_else(|| {
            format!("`tokenizer.ggml.{key}` is missing, and text cannot be read without it")
        })
    }

    fn for_each_token<T: Deserialize<'a> + Clone>(
        &self,
        key: &str,
        default: T,
    ) -> Result<Vec<T>, String> {
        let tokens = self.tokens.len();
        match self.get::<Vec<T>>(key)?.unwrap_or_else(|| vec![default; tokens]) {
            list if list.len() == tokens => Ok(list),
            list => Err(format!(
                "`tokenizer.ggml.{key}` has {} entries for {tokens} tokens",
                list.len()
            )),
        }
    }

    /// The id and the text of a token that a key names, such as `bos`.
    pub(super) fn named(&self, name: &str) -> Result<Option<(u32, &'a str)>, String> {
        // Some writers say "none" with -1, or with all bits set.
        let id = self.get::<i64>(&format!("{name}_token_id"))?;
        let Some(id) = id.and_then(|id| u32::try_from(id).ok()).filter(|&id| id != u32::MAX) else {
            return Ok(None);
        };
        match self.tokens.get(id as usize) {
            Some(text) => Ok(Some((id, text))),
            None => {
                Err(format!("`tokenizer.ggml.{name}_token_id` is {id}, but no token has that id"))
            }
        }
    }

    /// The tokens that end an answer.
    pub(super) fn end_tokens(&self) -> Result<Vec<u32>, String> {
        let mut ids = Vec::new();
        for name in ["eos", "eot", "eom"] {
            ids.extend(self.named(name)?.map(|(id, _)| id));
        }
        // llama.cpp knows these by their text, so converters often leave them out of the keys.
        let ends_turn = |text| ["<|eot_id|>", "<|eom_id|>", "<|im_end|>"].contains(&text);
        ids.extend(self.entries().filter(|&(_, text, _)| ends_turn(text)).map(|(id, ..)| id));
        Ok(ids)
    }

    /// Each token's id, text and type, but for those that only pad the vocabulary.
    fn entries(&self) -> impl DoubleEndedIterator<Item = (u32, &'a str, i64)> {
        let all = self.tokens.iter().zip(&self.types).enumerate();
        all.map(|(id, (&text, &kind))| (id as u32, text, kind)).filter(|entry| entry.2 != UNUSED)
    }

    pub(super) fn tokenizer_json(&self) -> Result<String, String> {
        // Of two tokens with one text, the first is the one that is written.
        let ids: HashMap<&str, u32> =
            self.entries().rev().map(|(id, text, _)| (text, id)).collect();
        let (mut json, usually_adds_bos) = match self.require("model")? {
            "gpt2" => self.byte_level(&ids)?,
            "llama" => (self.sentence_piece(&ids)?, true),
            other => {
                return Err(format!("`tokenizer.ggml.model` is {other:?}; supported: gpt2, llama"));
            }
        };
        let added = self.entries().filter(|&(id, text, kind)| {
            [UNKNOWN, CONTROL, USER_DEFINED].contains(&kind) && ids[text] == id
        });
        json["added_tokens"] = (added.map(|(id, text, kind)| {
            json!({
                "id": id, "content": text, "special": kind != USER_DEFINED, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false,
            })
        }))
        .collect();
        json["model"]["vocab"] = json!(ids);
        if self.get("add_bos_token")?.unwrap_or(usually_adds_bos)
            && let Some((id, text)) = self.named("bos")?
        {
            let bos = json!({ "SpecialToken": { "id": "bos", "type_id": 0 } });
            let [a, b] = ["A", "B"].map(|id| json!({ "Sequence": { "id": id, "type_id": 0 } }));
            json["post_processor"] = json!({
                "type": "TemplateProcessing", "single": [bos, a], "pair": [bos, a, b],
                "special_tokens": { "bos": { "id": "bos", "ids": [id], "tokens": [text] } },
            });
        }
        Ok(json.to_string())
    }

    /// The file only names the rules that cut a text into words. These are the models' own, from
    /// which llama.cpp's differ a little: for Laguna, on CRLF. Also says if a BOS is usual.
    fn byte_level(&self, ids: &HashMap<&str, u32>) -> Result<(Value, bool), String> {
        let split = |pattern: &str, behavior| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": behavior, "invert": false });
        let words = |number: &str| {
            let start = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
            let end = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
            split(&format!("{start}|{number}|{end}"), "Isolated")
        };
        let bytes = |cuts_as_gpt2| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": cuts_as_gpt2 });
        let name = self.require("pre")?;
        let is_llama3 = ["llama-bpe", "llama3", "llama-v3"].contains(&name);
        let steps = match name {
            "laguna" => {
                let lines = split(r"(?:\r?\n)+(?!\r?\n)", "MergedWithNext");
                json!([lines, words(r"\p{N}"), bytes(false)])
            }
            _ if is_llama3 => json!([words(r"\p{N}{1,3}"), bytes(false)]),
            "qwen2" => json!([words(r"\p{N}"), bytes(false)]),
            "smollm" | "starcoder" => {
                json!([{ "type": "Digits", "individual_digits": true }, bytes(true)])
            }
            // The converter calls Granite's `refact`, and that does not isolate digits first.
            "gpt-2" | "refact" => json!([bytes(true)]),
            other => {
                return Err(format!(
                    "`tokenizer.ggml.pre` is {other:?}; supported: laguna, llama-bpe, qwen2, smollm, \
                     starcoder, refact, gpt-2"
                ));
            }
        };
        let merge = |merge: &'a str| {
            let is_merge = |&(left, right): &(&str, &str)| {
                [left, right, &format!("{left}{right}")].iter().all(|text| ids.contains_key(text))
            };
            merge.split_once(' ').filter(is_merge).ok_or_else(|| {
                format!("`tokenizer.ggml.merges` has {merge:?}, which does not join two tokens into a third")
            })
        };
        let merges = self.require::<Vec<&str>>("merges")?.into_iter().map(merge);
        let json = json!({
            "normalizer": (name == "qwen2").then(|| json!({ "type": "NFC" })),
            "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
            "decoder": bytes(true),
            "model": { "type": "BPE", "merges": merges.collect::<Result<Vec<_>, _>>()?, "ignore_merges": is_llama3 },
        });
        Ok((json, is_llama3 || name == "laguna"))
    }

    /// SentencePiece joins the two neighbours that make the piece with the best score. That is BPE
    /// with each way to cut each piece as a merge, in the order of the scores.
    fn sentence_piece(&self, ids: &HashMap<&str, u32>) -> Result<Value, String> {
        let scores = self.for_each_token("scores", 0.0_f32)?;
        let mut pieces: Vec<_> = self.entries().collect();
        pieces.retain(|&(_, text, kind)| kind == NORMAL && text.len() <= MAX_PIECE_BYTES);
        pieces.sort_by(|a, b| scores[b.0 as usize].total_cmp(&scores[a.0 as usize]));
        let cuts = pieces
            .iter()
            .flat_map(|(_, text, _)| text.char_indices().skip(1).map(|(at, _)| text.split_at(at)));
        let merges: Vec<_> = cuts
            .filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right))
            .collect();

        let replace =
            |old, new| json!({ "type": "Replace", "pattern": { "String": old }, "content": new });
        let mut normalizers = vec![replace(" ", "▁")];
        let mut decoders =
            vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
        if self.get("add_space_prefix")?.unwrap_or(true) {
            normalizers.push(json!({ "type": "Prepend", "prepend": "▁" }));
            decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        let unknown = self.entries().find(|entry| entry.2 == UNKNOWN).map(|entry| entry.1);
        Ok(json!({
            "normalizer": { "type": "Sequence", "normalizers": normalizers },
            "decoder": { "type": "Sequence", "decoders": decoders },
            "model": { "type": "BPE", "merges": merges, "byte_fallback": true, "unk_token": unknown, "fuse_unk": true },
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::Tokenizer;

    fn tokenizer(keys: Value) -> Result<Tokenizer, String> {
        let keys = keys.as_object().unwrap().iter();
        let keys =
            keys.map(|(key, value)| (format!("tokenizer.ggml.{key}"), value.clone())).collect();
        Tokenizer::parse(&Vocabulary::new(&keys)?.tokenizer_json()?, None)
    }

    #[test]
    fn sentence_piece_joins_by_score_and_falls_back_to_bytes() {
        let tokenizer = tokenizer(json!({
            "model": "llama", "bos_token_id": 1,
            "tokens": ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab", "[PAD9]"],
            "token_type": [2, 3, 6, 6, 1, 1, 1, 1, 1, 5],
            "scores": [0, 0, 0, 0, -5, -5, -5, -2, -1, 0],
        }))
        .unwrap();
        assert_eq!(tokenizer.encode("ab aé", true).unwrap(), [1, 4, 8, 7, 2, 3]);
        assert_eq!(tokenizer.decode(&[4, 8, 7, 2, 3]).unwrap(), "ab aé");
        assert!(!tokenizer.has_text(1, true) && !tokenizer.has_text(9, false));
    }

    #[test]
    fn granites_rule_leaves_a_space_for_the_digit_after_a_run_of_them() {
        let encode = |pre| {
            let keys = json!({ "model": "gpt2", "pre": pre, "tokens": ["Ġ", "1", "ĠĠ"], "merges": ["Ġ Ġ"] });
            tokenizer(keys).unwrap().encode("  1", true).unwrap()
        };
        assert_eq!((encode("refact"), encode("smollm")), (vec![0, 0, 1], vec![2, 1]));
    }

    #[test]
    fn a_random_vocabulary_is_refused_or_usable() {
        const TEXTS: [&str; 8] = ["", " ", "a", "b", "ab", "a b", "▁", "<0x61>"];
        let (mut rng, mut usable) = (fastrand::Rng::with_seed(3), 0);
        for _ in 0..200 {
            let mut texts =
                |most| (0..rng.usize(..=most)).map(|_| rng.choice(TEXTS)).collect::<Vec<_>>();
            let (tokens, merges) = (texts(8), texts(1));
            let types: Vec<_> = tokens.iter().map(|_| rng.u8(..8)).collect();
            let Ok(tokenizer) = tokenizer(json!({
                "model": rng.choice(["gpt2", "llama"]), "pre": "gpt-2", "bos_token_id": rng.i8(-1..3),
                "tokens": tokens, "token_type": types, "merges": merges, "add_bos_token": true,
            })) else {
                continue;
            };
            tokenizer.decode(&tokenizer.encode("ab a\n b", true).unwrap()).unwrap();
            usable += 1;
        }
        assert!(usable > 50, "{usable}");
    }

    #[test]
    fn a_vocabulary_that_cannot_be_used_is_refused_by_its_key() {
        let good = json!({ "model": "gpt2", "pre": "laguna", "tokens": ["a", "b", "ab"], "merges": ["a b"] });
        assert_eq!(tokenizer(good.clone()).unwrap().encode("aba", true).unwrap(), [2, 0]);
        for (key, value) in [
            ("model", json!("bert")),
            ("pre", json!("tekken")),
            ("merges", json!(["ab ab"])),
            ("token_type", json!([1, 1])),
            ("tokens", json!([1, 2, 3])),
            ("bos_token_id", json!(3)),
        ] {
            let mut keys = good.clone();
            keys[key] = value;
            let error = tokenizer(keys).err().unwrap();
            assert!(error.starts_with(&format!("`tokenizer.ggml.{key}`")), "{error}");
        }
    }
}
