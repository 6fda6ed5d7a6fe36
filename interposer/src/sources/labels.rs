//! Follows the labels that the job opens and closes, while a request may need the layers of its calls.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::Layer;

use crate::base::thread::Thread;
use crate::base::{guard, log, memory, switches};
use crate::control::startup;
use crate::sites::{Label, LabelKey, LabelThread, with_labels};
use crate::torch::strings::StringLayout;

/// How far PyTorch's `record_function_enter_new` has been seen to work as we expect. Its mangled name vouches for the
/// types of its arguments, but not for its result, nor for how a label ends.
static RECORD_FUNCTION: AtomicU8 = AtomicU8::new(UNCHECKED);
const UNCHECKED: u8 = 0;
const AS_EXPECTED: u8 = 1;
const UNKNOWN: u8 = 2;

/// A `GradBucket` that claims to be one of more buckets than this is taken for something else.
const MOST_BUCKETS: usize = 1 << 20;

/// Runs `work` if labels are being followed. A job may open labels long before its first NCCL call starts the library.
fn if_following(work: impl FnOnce()) {
    guard::contain(|| {
        startup::decide_on_labels();
        if switches::following_labels() {
            work();
        }
    });
}

fn open(key: LabelKey, text: Label) {
    let thread = LabelThread::current();
    with_labels(|labels| labels.open(thread, key, text));
}

pub fn close(key: LabelKey) {
    if_following(|| {
        let thread = LabelThread::current();
        with_labels(|labels| labels.close(thread, key));
    });
}

/// One finished call of `record_function_enter_new`.
pub struct EnteredRecord {
    /// The address of the `std::string` with the label's text.
    pub name: usize,
    pub layout: StringLayout,
    /// The address of the function's result, which is a pointer to the label's object. It is `None` if the function has
    /// returned its result in another way than we expect.
    pub result: Option<usize>,
}

/// Opens the label that PyTorch has just entered.
pub fn enter_record(record: EnteredRecord) {
    if_following(|| {
        let label = match RECORD_FUNCTION.load(Relaxed) {
            UNKNOWN => return,
            UNCHECKED => record.read_checked(),
            // SAFETY: the function's first call has shown that it takes a string and returns a pointer where we look
            // for them. The mangled name says that the string is a reference, which lasts until our hook returns.
            _ => record.result.map(|result| unsafe { (*(result as *const usize), record.layout.read(record.name)) }),
        };
        // An object's address comes back only after its label has ended. If we did not see that, we see no ends at all.
        match label.filter(|(object, _)| !with_labels(|labels| labels.is_open(LabelKey::Recorded(*object)))) {
            Some((object, text)) => {
                _ = RECORD_FUNCTION.compare_exchange(UNCHECKED, AS_EXPECTED, Relaxed, Relaxed);
                open(LabelKey::Recorded(object), text.into());
            }
            None => {
                RECORD_FUNCTION.store(UNKNOWN, Relaxed);
                with_labels(|labels| labels.close_all_recorded());
                log::warn(format_args!(
                    "this PyTorch's record_function is not as expected, so layer names cannot be read from the labels \
                     of FSDP2 or other parts of PyTorch"
                ));
            }
        }
    });
}

impl EnteredRecord {
    /// Returns the address of the label's object, and its text, if both can be read.
    fn read_checked(&self) -> Option<(usize, String)> {
        let object = memory::read_word(self.result?).filter(|object| memory::read_word(*object).is_some())?;
        Some((object, self.layout.read_checked(self.name)?))
    }
}

/// Runs `forward`, in which DDP reduces the `GradBucket` at the address `bucket`, under a label with its number.
pub fn reduce_bucket<T>(bucket: usize, forward: impl FnOnce() -> T) -> T {
    if_following(|| {
        // A `GradBucket` begins with its index, and the number of buckets.
        let [index, count] = [bucket, bucket.wrapping_add(memory::WORD)].map(memory::read_word);
        if let Some((index, _)) = index.zip(count).filter(|(index, count)| index < count && *count <= MOST_BUCKETS) {
            open(LabelKey::Bucket, Layer::label_of_bucket(index).into());
        }
    });
    scopeguard::defer!(close(LabelKey::Bucket));
    forward()
}

/// Opens an NVTX range. Even one without a `text` is opened, so that the job's pops stay paired with its pushes.
pub fn open_nvtx(key: LabelKey, text: impl FnOnce() -> Option<Label>) {
    if !is_nccls_own() {
        if_following(|| open(key, text().unwrap_or_default()));
    }
}

pub fn close_nvtx(key: LabelKey) {
    if !is_nccls_own() {
        close(key);
    }
}

/// NCCL has an NVTX range around each of its calls, which can say nothing of that call's layer.
fn is_nccls_own() -> bool {
    Thread::with(|thread| thread.in_nccl.is_set())
}

/// Remembers the `text` that the job has registered with NVTX, and will name by `handle`. That is done even while
/// labels are not followed, since a later request may need it.
pub fn register_nvtx_text(handle: usize, text: impl FnOnce() -> Option<Label>) {
    guard::contain(|| {
        startup::decide_on_labels();
        text().map(|text| with_labels(|labels| labels.register(handle, text)))
    });
}
