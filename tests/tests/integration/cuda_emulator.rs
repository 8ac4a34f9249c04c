//! The emulator refuses what hardware would refuse, or would get wrong only some of the time.
// These tests make, on purpose, the raw calls that the device's handles are there to prevent.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use cudarc::driver::sys::{self, CUresult};
use laguna_tests::log_on_emulator;

const WORDS: usize = 16;

/// A card's stream and a buffer of [`WORDS`] words. Its context is current until another is opened.
struct Card {
    stream: sys::CUstream,
    buffer: u64,
}

impl Card {
    fn open(id: i32) -> Self {
        let (mut context, mut card) = (null_mut(), Self { stream: null_mut(), buffer: 0 });
        // SAFETY: the pointers are to live values.
        unsafe {
            sys::cuDevicePrimaryCtxRetain(&mut context, id).result().unwrap();
            sys::cuCtxSetCurrent(context).result().unwrap();
            sys::cuStreamCreate(&mut card.stream, 1).result().unwrap();
            sys::cuMemAlloc_v2(&mut card.buffer, 4 * WORDS).result().unwrap();
        }
        card
    }

    /// Launches two warps that run `body`, with `words` pointing to `buffer`.
    fn launch(&self, body: &str, buffer: u64, shared_bytes: u32) -> CUresult {
        let text = format!(r#"extern "C" __global__ void test(unsigned* words) {{ {body} }}"#);
        let cubin = laguna_cuda::nvrtc::compile("test", &text, (8, 6)).unwrap().cubin;
        let (mut module, mut function) = (null_mut(), null_mut());
        let mut arguments = [from_ref(&buffer).cast_mut().cast::<c_void>()];
        let most_shared =
            sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the pointers are to live values, and the kernel takes the one argument.
        unsafe {
            sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()).result().unwrap();
            sys::cuModuleGetFunction(&mut function, module, c"test".as_ptr()).result().unwrap();
            sys::cuFuncSetAttribute(function, most_shared, shared_bytes as i32);
            let (stream, arguments) = (self.stream, arguments.as_mut_ptr());
            sys::cuLaunchKernel(
                function,
                1,
                1,
                1,
                64,
                1,
                1,
                shared_bytes,
                stream,
                arguments,
                null_mut(),
            )
        }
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
            assert_eq!(card.run(&body.replace("WAIT", wait)), Ok(7));
            assert_eq!(card.run(&body.replace("WAIT", "")), Ok(u32::MAX));
        }

        let reader = Card { buffer: card.buffer, ..Card::open(0) };
        card.launch("words[0] = 7;", card.buffer, 0).result().unwrap();
        assert_eq!(reader.first_word(), Ok(u32::MAX));
        // SAFETY: the stream and the event are live.
        unsafe { sys::cuStreamWaitEvent(reader.stream, card.recorded_event(), 0) };
        assert_eq!(reader.first_word(), Ok(7));
    });
}
