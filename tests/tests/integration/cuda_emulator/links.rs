//! Kernels that wait for other cards, through mapped host memory or a peer's.

use cudarc::driver::sys::{self, CUresult};
use laguna_tests::{emulator_counts, on_emulator};

use super::{Card, Mapped};

/// Each of two blocks sends its count of launches to the other card, and waits for the same. It counts
/// in `words[0]` the words that were stale after RECEIVE, and in `words[1]` lost shared memory.
const EXCHANGE: &str = "
    __shared__ unsigned own;
    const unsigned turn = variables[blockIdx.x] + 1;
    own = 2 * number + blockIdx.x;
    __syncthreads();
    variables[blockIdx.x] = turn;
    auto box = [&](unsigned card) { return words + 4 + ((turn % 2 * 2 + card) * 2 + blockIdx.x) * 256 + 4 * threadIdx.x; };
    store16_system(box(1 - number), make_uint4(turn, turn, turn, turn));
    if (threadIdx.x % 32 == 0) while (load4_system(box(number)) != turn) nap();
    __syncwarp();
    auto stale = [&] {
        const uint4 got = load16_system(box(number));
        return got.x != turn || got.y != turn || got.z != turn || got.w != turn;
    };
    RECEIVE
    words[0] += stale();
    __syncthreads();
    words[1] += own != 2 * number + blockIdx.x;";

const TURNS: u64 = 100;

fn exchange(receive: &str) -> Vec<u32> {
    let cards = [0, 1].map(Card::open);
    let memory = Mapped::new(4 + 8 * 256);
    for (card, number) in cards.iter().zip(0..) {
        let kernel = card.load(&EXCHANGE.replace("RECEIVE", receive), 0);
        (0..TURNS).for_each(|_| card.start(kernel, 2, memory.address, number).result().unwrap());
    }
    cards.iter().for_each(Card::finish);
    memory.read()[..2].to_vec()
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn stores_arrive_word_by_word_and_each_is_counted_once() {
    on_emulator(&[], || {
        assert_eq!(exchange("while (warp_any(stale())) nap();"), [0, 0]);
        for count in ["link_bytes_read", "link_bytes_written"] {
            assert_eq!(emulator_counts(count)[..3], [TURNS * 2048, TURNS * 2048, 0]);
        }
        assert!(emulator_counts("link_polls")[0] > TURNS * 128);
        assert_ne!(exchange("")[0], 0, "one word is no sign of the others");
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_wait_ends_by_the_host_or_by_the_clock() {
    on_emulator(&[], || {
        let (card, memory) = (Card::open(0), Mapped::new(4));
        // SAFETY: the stream is live.
        let is_done = || unsafe { sys::cuStreamQuery(card.stream) } == CUresult::CUDA_SUCCESS;
        let wait = "atomicAdd(words + 1, !threadIdx.x); while (!load4_system(words)) nap();";
        card.start(card.load(wait, 0), 100, memory.address, 0).result().unwrap();
        assert!((0..10).all(|_| !is_done()));
        assert_eq!(memory.read()[1], 82, "only one block for each multiprocessor is resident");
        memory.write(&[1]);
        assert!(is_done());

        let sleep = "for (auto start = nanoseconds(); nanoseconds() - start < 1000000;) nap();";
        card.launch(sleep, 0, 0).result().unwrap();
        assert!((0..100).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(1));
            is_done()
        }));
    });
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn links_can_be_made_faulty() {
    const FILL: &str = "store4_system(words + threadIdx.x % 16, 64);";
    let sound = |words: &[u32]| words.iter().filter(|&&word| word == 64).count();
    for (fault, wanted) in [("none", 64..65), ("wrong", 32..64), ("lost", 0..1)] {
        on_emulator(&[("LAGUNA_EMULATOR_MAPPED", fault)], || {
            let (card, memory) = (Card::open(0), Mapped::new(64));
            card.launch(&FILL.replace("16", "64"), memory.address, 0).result().unwrap();
            card.finish();
            assert!(wanted.contains(&sound(&memory.read())));
        });
    }
    for access in ["0", "1", "wrong"] {
        on_emulator(&[("LAGUNA_EMULATOR_PEER", access)], || {
            let (peer, card) = (Card::open(1), Card::open(0));
            // SAFETY: the context is live.
            let enabled = unsafe { sys::cuCtxEnablePeerAccess(peer.context, 0) }.result().is_ok();
            assert_eq!(enabled, access != "0");
            if enabled {
                let kernel = card.load(FILL, 0);
                let send = |_| {
                    card.start(kernel, 1, peer.buffer, 0).result().unwrap();
                    card.finish();
                    peer.enter();
                    peer.first_word().unwrap()
                };
                assert_eq!(sound(&(0..64).map(send).collect::<Vec<_>>()) == 64, access == "1");
            }
        });
    }
}
