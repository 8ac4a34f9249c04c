//! The emulator refuses what hardware would refuse, or would get wrong only some of the time.
// These tests make, on purpose, the raw calls that the device's handles are there to prevent.
#![allow(unsafe_code)]

mod arithmetic;
mod links;

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use cudarc::driver::sys::{self, CUresult};
use laguna_tests::{emulator_counts, log_on_emulator, on_emulator};

const WORDS: usize = 16;

/// A card's stream and a buffer of [`WORDS`] words. Its context is current until another is used.
struct Card {
    context: sys::CUcontext,
    stream: sys::CUstream,
    buffer: u64,
}

#[derive(Clone, Copy)]
struct Kernel {
    function: sys::CUfunction,
    shared_bytes: u32,
}

/// Zeroed words of host memory that kernels can use. A context must be current.
#[derive(Clone, Copy)]
struct Mapped {
    address: u64,
    words: usize,
}

impl Mapped {
    fn new(words: usize) -> Self {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let (mut host, mut address) = (null_mut(), 0);
        // SAFETY: the pointers are to live values.
        unsafe {
            sys::cuMemHostAlloc(&mut host, 4 * words, flags).result().unwrap();
            sys::cuMemHostGetDevicePointer_v2(&mut address, host, 0).result().unwrap();
        }
        let mapped = Self { address, words };
        mapped.write(&vec![0; words]);
        mapped
    }

    fn write(self, words: &[u32]) {
        assert!(words.len() <= self.words);
        // SAFETY: the memory is never freed, and kernels run only within calls to the driver.
        unsafe { (self.address as *mut u32).copy_from(words.as_ptr(), words.len()) };
    }

    fn read(self) -> Vec<u32> {
        // SAFETY: as in `write`.
        unsafe { std::slice::from_raw_parts(self.address as *const u32, self.words) }.to_vec()
    }
}

impl Card {
    fn open(id: i32) -> Self {
        let mut card = Self { context: null_mut(), stream: null_mut(), buffer: 0 };
        // SAFETY: the pointers are to live values.
        unsafe {
            sys::cuDevicePrimaryCtxRetain(&mut card.context, id).result().unwrap();
            card.enter();
            sys::cuStreamCreate(&mut card.stream, 1).result().unwrap();
            sys::cuMemAlloc_v2(&mut card.buffer, 4 * WORDS).result().unwrap();
        }
        card
    }

    fn enter(&self) {
        // SAFETY: the context is live.
        unsafe { sys::cuCtxSetCurrent(self.context) }.result().unwrap();
    }

    /// A kernel of two warps that run `body`, which has the arguments `words` and `number`, and the
    /// module's `variables`.
    fn load(&self, body: &str, shared_bytes: u32) -> Kernel {
        let text = format!(
            r#"MODULE_VARIABLE unsigned variables[4];
            extern "C" __global__ void test(unsigned* words, unsigned number) {{ {body} }}"#
        );
        let cubin = laguna_cuda::nvrtc::compile("test", &text, (8, 6)).unwrap().cubin;
        let (mut module, mut function) = (null_mut(), null_mut());
        let most_shared =
            sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        self.enter();
        // SAFETY: the pointers are to live values.
        unsafe {
            sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()).result().unwrap();
            sys::cuModuleGetFunction(&mut function, module, c"test".as_ptr()).result().unwrap();
            sys::cuFuncSetAttribute(function, most_shared, shared_bytes as i32);
        }
        Kernel { function, shared_bytes }
    }

    fn start(&self, kernel: Kernel, blocks: u32, words: u64, number: u64) -> CUresult {
        let mut arguments = [&words, &number].map(|it| from_ref(it).cast_mut().cast::<c_void>());
        let (Kernel { function, shared_bytes }, arguments) = (kernel, arguments.as_mut_ptr());
        self.enter();
        // SAFETY: the pointers are to live values, and the kernel takes the two arguments.
        unsafe {
            sys::cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                64,
                1,
                1,
                shared_bytes,
                self.stream,
                arguments,
                null_mut(),
            )
        }
    }

    fn launch(&self, body: &str, buffer: u64, shared_bytes: u32) -> CUresult {
        self.start(self.load(body, shared_bytes), 1, buffer, 0)
    }

    fn finish(&self) {
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamSynchronize(self.stream) }.result().unwrap();
    }

    /// The buffer's first word, once all work is done.
    fn first_word(&self) -> Result<u32, CUresult> {
        let mut word = 0_u32;
        // SAFETY: the word is live, and a copy to pageable memory is done when the call returns.
        match unsafe {
            sys::cuMemcpyDtoHAsync_v2((&raw mut word).cast(), self.buffer, 4, self.stream)
        } {
            CUresult::CUDA_SUCCESS => Ok(word),
            status => Err(status),
        }
    }

    fn run(&self, body: &str) -> Result<u32, CUresult> {
        self.launch(body, self.buffer, 256).result().unwrap();
        self.first_word()
    }

    fn capture(&self, calls: impl FnOnce()) -> CUresult {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamBeginCapture_v2(self.stream, mode) }.result().unwrap();
        calls();
        // SAFETY: the stream is live, and the pointer is to a live one.
        unsafe { sys::cuStreamEndCapture(self.stream, &mut null_mut()) }
    }

    fn recorded_event(&self) -> sys::CUevent {
        let mut event = null_mut();
        // SAFETY: the stream is live, and the pointer is to a live one.
        unsafe {
            sys::cuEventCreate(&mut event, 0).result().unwrap();
            sys::cuEventRecord(event, self.stream).result().unwrap();
        }
        event
    }
}

fn assert_reports(causes: &[&str], misuse: impl FnOnce()) {
    let Some(log) = log_on_emulator(&[], misuse) else { return };
    let reports: Vec<_> = log.lines().filter(|line| line.starts_with("emulated CUDA")).collect();
    assert_eq!(reports.len(), causes.len(), "{log}");
    assert!(reports.iter().zip(causes).all(|(report, cause)| report.contains(cause)), "{log}");
}

/// Each kernel fails a card of its own.
fn assert_faults(kernels: &[(&str, &str)]) {
    let causes: Vec<_> = kernels.iter().map(|&(_, cause)| cause).collect();
    assert_reports(&causes, || {
        for (id, (body, _)) in (0..).zip(kernels) {
            assert_eq!(
                Card::open(id).run(body),
                Err(CUresult::CUDA_ERROR_ILLEGAL_ADDRESS),
                "{body}"
            );
        }
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_pointer_from_another_card() {
    assert_reports(&["a pointer from another card"; 2], || {
        let (other, card) = (Card::open(1), Card::open(0));
        assert_eq!(card.run("words[0] = 7;"), Ok(7));
        assert_eq!(
            card.launch("words[0] = 7;", other.buffer, 0),
            CUresult::CUDA_ERROR_INVALID_VALUE
        );
        assert!(Card { buffer: other.buffer, ..card }.first_word().is_err());
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn an_access_out_of_bounds() {
    assert_faults(&[
        ("words[threadIdx.x % 17] = 1;", "out of bounds, at offset 64 of a buffer of 64 bytes"),
        ("words[0] = words[1 << 20];", "out of bounds, at offset 4194304"),
        ("words[0] = dynamic_shared()[256];", "out of bounds"),
        ("__shared__ unsigned few[8]; few[threadIdx.x] = 1;", "an index out of bounds"),
        ("copy_async16(dynamic_shared(), words + 16, true);", "out of bounds, at offset"),
    ]);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_misaligned_16_byte_access() {
    assert_faults(&[
        ("words[0] = load16(words + 2).x;", "a misaligned 16-byte access"),
        (
            "*(float4*)(dynamic_shared() + 4) = make_float4(0, 0, 0, 0);",
            "a misaligned 16-byte access",
        ),
        (
            "copy_async16(dynamic_shared(), words + 1, true);",
            "a misaligned 16-byte access by cp.async",
        ),
        ("unsigned out[4]; load_matrices(out, dynamic_shared() + 8);", "access by ldmatrix"),
    ]);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_warp_that_does_not_meet() {
    assert_faults(&[("if (threadIdx.x) shuffle(1, 0); __syncthreads();", "that never come")]);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn too_much_shared_memory_for_sm_86() {
    assert_reports(&["too much shared memory for sm_86", "too much shared memory"], || {
        let card = Card::open(0);
        assert_eq!(card.launch("", 0, 99 << 10), CUresult::CUDA_SUCCESS);
        assert_eq!(card.launch("", 0, (99 << 10) + 1), CUresult::CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_call_that_is_illegal_during_graph_capture() {
    let causes =
        ["cuMemAlloc", "cuStreamSynchronize", "pageable", "outside the graph", "not joined"];
    assert_reports(&causes, || {
        let (other, card) = (Card::open(0), Card::open(0));
        let earlier = other.recorded_event();
        assert_eq!(card.capture(|| ()), CUresult::CUDA_SUCCESS);
        let illegal: [&dyn Fn(); 4] = [
            // SAFETY: the pointer is to a live integer.
            &|| _ = unsafe { sys::cuMemAlloc_v2(&mut 0, 4) },
            // SAFETY: the stream is live.
            &|| _ = unsafe { sys::cuStreamSynchronize(card.stream) },
            &|| _ = card.first_word(),
            // SAFETY: the stream and the event are live.
            &|| _ = unsafe { sys::cuStreamWaitEvent(card.stream, earlier, 0) },
        ];
        for call in illegal {
            assert_eq!(card.capture(call), CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        }
        // SAFETY: the streams, the event and the buffer are live.
        let fork = || unsafe {
            sys::cuStreamWaitEvent(other.stream, card.recorded_event(), 0);
            sys::cuMemsetD8Async(other.buffer, 0, 4, other.stream);
        };
        assert_eq!(card.capture(fork), CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_missing_wait_gives_wrong_results() {
    assert_reports(&[], || {
        let card = Card::open(0);
        let copy = "if (threadIdx.x) return; words[1] = 7; copy_async4(dynamic_shared(), words + 1); \
                    copy_commit(); WAIT words[0] = load4(dynamic_shared());";
        let share = "if (threadIdx.x == 32) store4(dynamic_shared(), 7); WAIT \
                     if (threadIdx.x == 0) words[0] = load4(dynamic_shared());";
        for (body, wait) in [(copy, "copy_wait<0>();"), (share, "__syncthreads();")] {
            let results = |wait| {
                let kernel = card.load(&body.replace("WAIT", wait), 256);
                let run = |_| {
                    card.start(kernel, 1, card.buffer, 0).result().unwrap();
                    card.first_word().unwrap()
                };
                (0..20).map(run).collect::<Vec<_>>()
            };
            assert_eq!(results(wait), [7; 20]);
            assert!(results("").contains(&u32::MAX));
        }

        let reader = Card { buffer: card.buffer, ..Card::open(0) };
        card.launch("words[0] = 8;", card.buffer, 0).result().unwrap();
        assert_ne!(reader.first_word(), Ok(8));
        // SAFETY: the stream and the event are live.
        unsafe { sys::cuStreamWaitEvent(reader.stream, card.recorded_event(), 0) };
        assert_eq!(reader.first_word(), Ok(8));
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn blocks_warps_and_lanes_run_in_the_order_of_the_seed() {
    let order = |seed| {
        let log = log_on_emulator(&[("LAGUNA_EMULATOR_SEED", seed)], || {
            let (card, turns) = (Card::open(0), Mapped::new(8 * 64));
            let body = "words[blockIdx.x * 64 + threadIdx.x] = atomicAdd(variables, 1);";
            card.start(card.load(body, 0), 8, turns.address, 0).result().unwrap();
            card.finish();
            let turns = turns.read();
            assert!(!turns.iter().step_by(64).is_sorted(), "blocks");
            assert!(!turns.chunks(64).all(|block| block[0] < block[32]), "warps");
            assert!(!turns[..32].is_sorted(), "lanes");
            eprintln!("{turns:?}");
        });
        log.map(|log| log.lines().last().unwrap().to_owned())
    };
    // The variables tell the inner runs apart, so the same seed is spelt in two ways.
    if let [Some(first), Some(again), Some(other)] = ["1", "01", "2"].map(order) {
        assert!(first == again && first != other);
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn the_report_shows_what_two_streams_overlap() {
    on_emulator(&[], || {
        let (copier, card, host) = (Card::open(0), Card::open(0), Mapped::new(WORDS));
        let kernel = card.load("prefetch(words);", 0);
        for _ in 0..2 {
            card.start(kernel, 1, card.buffer, 0).result().unwrap();
            // SAFETY: the buffers and the stream are live.
            unsafe {
                sys::cuMemcpyHtoDAsync_v2(copier.buffer, host.address as _, 8, copier.stream)
            };
        }
        // SAFETY: the buffers, the stream and the event are live.
        unsafe {
            sys::cuStreamWaitEvent(card.stream, copier.recorded_event(), 0);
            sys::cuMemcpyDtoHAsync_v2(host.address as _, copier.buffer, 4, card.stream);
        }
        card.finish();
        let names = ["work", "longest_path", "uploaded_bytes", "downloaded_bytes", "prefetches"];
        assert_eq!(names.map(|name| emulator_counts(name)[0]), [5, 3, 16, 4, 128]);
    });
}
