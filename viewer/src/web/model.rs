//! A model in a worker, which may block on reading a file and on the CPU's work.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use js_sys::{Function, Uint8Array};
use laguna_chat::{Choice, Overrides, Session, TextModel};
use laguna_runtime::trace::Event;
use laguna_runtime::{
    Backend, Checkpoint, DeviceSettings, Engine, ModelFiles, Precision, Progress, Settings,
    StreamedFile, builtin,
};
use send_wrapper::SendWrapper;
use serde::Deserialize;
use wasm_bindgen::prelude::*;
use web_sys::{File, FileReaderSync};

use crate::clock::Clock;
use crate::prompt::Prompt;

/// A browser does not tell how much memory a GPU has, so the cache is kept small.
const CONTEXT: usize = 4096;
/// What a model on the CPU may take of wasm's 4 GiB.
const CPU_BYTES: u64 = 7 << 29;

#[derive(Deserialize)]
struct Options {
    /// `cpu`, `wgpu`, or else the best.
    backend: String,
    is_exact: bool,
    memory: Option<u64>,
}

struct ChosenFile {
    name: String,
    file: SendWrapper<File>,
}

impl StreamedFile for ChosenFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.file.size() as u64
    }

    fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let piece = self.file.slice_with_f64_and_f64(range.start as f64, range.end as f64);
        let read = piece.and_then(|piece| FileReaderSync::new()?.read_as_array_buffer(&piece));
        let bytes = read.ok().map(|buffer| Uint8Array::new(&buffer).to_vec());
        let whole = bytes.filter(|bytes| bytes.len() as u64 == range.end - range.start);
        whole.ok_or_else(|| {
            io::Error::other("it can no longer be read; has it been moved or changed?")
        })
    }
}

#[wasm_bindgen]
pub struct Model {
    session: Session,
    name: String,
    choice: Option<Choice>,
    text: String,
    tokens: Vec<u32>,
    error: Option<String>,
}

#[wasm_bindgen]
impl Model {
    /// The GGUF whose parts are `files`, or else the built-in model. `report` is given the share of the
    /// weights that are loaded.
    pub async fn load(
        files: Vec<File>,
        options: String,
        report: Function,
    ) -> Result<Self, JsError> {
        let options: Options = serde_json::from_str(&options)?;
        let chosen = |file: File| {
            Arc::new(ChosenFile { name: file.name(), file: SendWrapper::new(file) }) as _
        };
        let (files, drafter, name) = if let Some(name) = files.first().map(File::name) {
            (ModelFiles::streamed(files.into_iter().map(chosen).collect())?, None, name)
        } else {
            let drafter = Checkpoint::from_files(&ModelFiles::locate_drafter(builtin::NAME)?)?;
            (ModelFiles::locate(builtin::NAME)?, Some(drafter), "the built-in toy model".to_owned())
        };
        let target = Checkpoint::from_files(&files)?;
        let text = TextModel::load_with(&files, &Overrides::default())?;

        let mut device = DeviceSettings::new(match &*options.backend {
            "cpu" => Backend::Cpu,
            "wgpu" => Backend::Wgpu,
            _ => Backend::Auto,
        });
        device.memory = options.memory.or((device.backend == Backend::Cpu).then_some(CPU_BYTES));
        let mut settings = Settings::default();
        (settings.max_num_seqs, settings.preferred_model_len) = (1, Some(CONTEXT));
        (settings.cache_tokens, settings.host_memory) = (Some(CONTEXT), Some(0));
        settings.precision = if options.is_exact { Precision::Exact } else { Precision::Fast };
        let progress = |progress: Progress| {
            let share = progress.loaded_bytes as f64 / progress.total_bytes as f64;
            report.call1(&JsValue::NULL, &share.into()).ok();
        };
        let engine =
            Engine::new(device.open().await?, &target, drafter.as_ref(), &settings, progress)
                .await?;
        let mut session = Session::new(text, engine, Arc::new(Clock::default()));
        session.set_tracing(true);
        Ok(Self {
            session,
            name,
            choice: None,
            text: String::new(),
            tokens: Vec::new(),
            error: None,
        })
    }

    /// The trace's first line. wgpu cannot name a browser's GPU, so the scripts do.
    pub fn header(&self, gpu_name: &str) -> Vec<u8> {
        let mut header = self.session.trace_header(&self.name, Some("its DFlash drafter"));
        if !self.is_on_cpu() {
            header.device = gpu_name.to_owned();
        }
        Event::Header(Box::new(header)).to_line()
    }

    pub fn is_on_cpu(&self) -> bool {
        self.session.device_name().starts_with("CPU")
    }

    /// An error is the prompt's.
    pub fn start(&mut self, prompt: &str) -> Result<(), JsError> {
        (self.text, self.tokens, self.error) = Default::default();
        let started = serde_json::from_str::<Prompt>(prompt)?.start(&mut self.session);
        self.choice = started.map_err(|refusal| JsError::new(&refusal.to_string()))?;
        Ok(())
    }

    pub fn stop(&mut self) {
        self.choice = None;
    }

    pub fn is_idle(&self) -> bool {
        self.session.is_idle()
    }

    /// Gives the step's line of the trace. An error is the device's.
    pub async fn step(&mut self) -> Result<Vec<u8>, JsError> {
        self.session.poll(|_| {}).await?;
        while let Some(event) = self.choice.as_mut().and_then(Choice::ready) {
            match event {
                Ok(event) => {
                    self.text += &event.text();
                    self.tokens.extend(event.tokens);
                }
                Err(failure) => self.error = Some(failure.message),
            }
        }
        Ok(self.session.take_trace().map(|step| Event::Step(step).to_line()).unwrap_or_default())
    }

    /// The answer so far, as JSON.
    pub fn answer(&self) -> String {
        serde_json::json!({"text": self.text, "tokens": self.tokens, "error": self.error})
            .to_string()
    }
}
