//! Tells from a Python stack what its thread is doing. A frame is a text such as `forward (/src/model.py:42)`, and a
//! stack has its innermost frame first.

use rangeshim_protocol::Owner;

/// The modules of Python's standard library in which a thread only waits for another thread or process.
const WAITING_MODULES: [&str; 7] = [
    "/threading.py:",
    "/queue.py:",
    "/selectors.py:",
    "/socketserver.py:",
    "/concurrent/futures/",
    "/multiprocessing/connection.py:",
    "/multiprocessing/synchronize.py:",
];

/// The modules whose functions wait for other ranks: PyTorch's collectives and its store, JAX's helpers for several
/// hosts, and the queue through which vLLM's and SGLang's workers hear from each other.
const MODULES_THAT_WAIT_FOR_RANKS: [&str; 5] = [
    "/torch/distributed/distributed_c10d.py:",
    "/torch/distributed/rendezvous.py:",
    "/torch/distributed/elastic/utils/store.py:",
    "/jax/experimental/multihost_utils.py:",
    "/shm_broadcast.py:",
];

fn function_of(frame: &str) -> &str {
    frame.split_once(" (").map_or(frame, |(function, _)| function)
}

/// The file and the line of a frame, as `/src/model.py:42`.
pub fn place_of(frame: &str) -> &str {
    frame.split_once(" (").and_then(|(_, rest)| rest.strip_suffix(')')).unwrap_or(frame)
}

/// Whether a frame is of the user's own code, and not of an installed package or of Python itself.
pub fn is_users(frame: &str) -> bool {
    let place = place_of(frame);
    Owner::of(place.rsplit_once(':').map_or(place, |(file, _)| file)) == Owner::User
}

fn is_in_any(frame: &str, modules: &[&str]) -> bool {
    modules.iter().any(|module| frame.contains(module))
}

/// The frames of the call that the user's code is making, and the user's innermost frame after them.
fn innermost_call(stack: &[String]) -> &[String] {
    stack.iter().position(|frame| is_users(frame)).map_or(stack, |at| &stack[..=at])
}

/// Whether a thread is in a library's function that has `barrier` in its name, or in the user's function of just that
/// name.
pub fn is_in_a_barrier(stack: &[String]) -> bool {
    innermost_call(stack).iter().any(|frame| {
        let function = function_of(frame).to_lowercase();
        if is_users(frame) { function.rsplit('.').next() == Some("barrier") } else { function.contains("barrier") }
    })
}

pub fn is_in_a_collective(stack: &[String]) -> bool {
    innermost_call(stack).iter().any(|frame| is_in_any(frame, &MODULES_THAT_WAIT_FOR_RANKS))
}

pub fn is_in_a_data_loader(stack: &[String]) -> bool {
    stack.iter().any(|frame| frame.contains("/dataloader.py:") || frame.contains("/stateful_dataloader.py:"))
}

/// Whether a thread waits for another thread of its process, as the main thread does during PyTorch's backward pass.
pub fn waits_for_a_thread(stack: &[String]) -> bool {
    let is_such_a_wait = |frame: &String| {
        is_in_any(frame, &["/threading.py:", "/queue.py:"]) || function_of(frame).ends_with("run_backward")
    };
    stack.first().is_some_and(is_such_a_wait) && !is_in_a_data_loader(stack)
}

/// Whether a thread other than the main one has no part in the job's work now. It waits to be given some, or it belongs
/// to a library that has nothing to do with the model, such as a logger.
pub fn is_idle_helper(stack: &[String]) -> bool {
    let is_of_the_job =
        |frame: &String| is_users(frame) || (frame.contains("/torch/") && !frame.contains("/compile_worker/"));
    let waits_for_work = stack.first().is_some_and(|frame| is_in_any(frame, &WAITING_MODULES));
    !is_in_a_data_loader(stack) && (waits_for_work || !stack.iter().any(is_of_the_job))
}

/// The frames of a DataLoader's worker that is making a batch, without those that it has inherited from its parent. It
/// is `None` for a worker that waits for an order, and for any other process.
pub fn of_a_busy_worker(stack: &[String]) -> Option<&[String]> {
    let own = &stack[..=stack.iter().position(|frame| function_of(frame) == "_worker_loop")?];
    let waits_for_an_order = matches!(own, [.., called, _] if called.contains("/multiprocessing/queues.py:"));
    (!waits_for_an_order).then_some(own)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A stack from words such as `wait:py/threading.py`. `py` is Python's library, and `pkg` the installed packages.
    fn stack(frames: &str) -> Vec<String> {
        let frame = |word: &str| {
            let (function, file) = word.split_once(':').unwrap();
            let file =
                file.replace("py/", "/usr/lib/python3.12/").replace("pkg/", "/venv/lib/python3.12/site-packages/");
            format!("{function} ({file}:7)")
        };
        frames.split(' ').map(frame).collect()
    }

    const LOADER: &str = "wait:py/threading.py get:py/queue.py _get_data:pkg/torch/utils/data/dataloader.py";

    #[test]
    fn only_the_call_that_the_users_code_is_making_counts_as_a_wait_for_ranks() {
        let barrier = stack("barrier:pkg/torch/distributed/distributed_c10d.py save:/train.py");
        assert!(is_in_a_barrier(&barrier) && is_in_a_collective(&barrier));
        let gather =
            stack("all_gather:pkg/torch/distributed/distributed_c10d.py after_barrier:pkg/x.py main:/train.py");
        assert!(is_in_a_collective(&gather));
        let pickling = stack("__getstate__:/model.py all_gather_object:pkg/torch/distributed/distributed_c10d.py");
        assert!(!is_in_a_collective(&pickling));
        assert!(!is_in_a_barrier(&stack("load:/data.py with_barrier:pkg/x.py main:/train.py")));
        assert!(
            is_in_a_barrier(&stack("Group.barrier:/train.py"))
                && !is_in_a_barrier(&stack("save_then_barrier:/train.py"))
        );
    }

    #[test]
    fn helpers_that_wait_for_work_are_idle_and_those_in_the_model_or_the_loader_are_not() {
        for (frames, is_idle) in [
            ("wait:py/threading.py _feed:py/multiprocessing/queues.py", true),
            ("wait:py/threading.py get:py/queue.py log_forever:/train.py", true),
            ("select:py/selectors.py do_one_step:pkg/torch/utils/data/_utils/pin_memory.py", true),
            ("_recv_msg:pkg/torch/_inductor/compile_worker/subproc_pool.py run:py/threading.py", true),
            ("read:pkg/wandb/client.py run:py/threading.py", true),
            ("backward:pkg/torch/distributed/fsdp/_fsdp_param_group.py", false),
            ("upload:/train.py run:py/threading.py", false),
            (LOADER, false),
        ] {
            assert_eq!(is_idle_helper(&stack(frames)), is_idle, "{frames}");
        }
        assert!(waits_for_a_thread(&stack("_engine_run_backward:pkg/torch/autograd/graph.py main:/train.py")));
        assert!(!waits_for_a_thread(&stack(LOADER)));
    }

    #[test]
    fn a_worker_is_busy_unless_it_waits_for_an_order_and_loses_its_parents_frames() {
        let inherited = "_worker_loop:pkg/torch/utils/data/_utils/worker.py _bootstrap:py/process.py main:/train.py";
        let busy = stack(&format!("wait:py/threading.py __getitem__:/data.py {inherited}"));
        assert_eq!(of_a_busy_worker(&busy), Some(&busy[..3]));
        let idle = stack(&format!("select:py/selectors.py get:py/multiprocessing/queues.py {inherited}"));
        assert_eq!((of_a_busy_worker(&idle), of_a_busy_worker(&stack("main:/train.py"))), (None, None));
    }
}
