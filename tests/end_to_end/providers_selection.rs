//! Which launches of other providers' kernels get measured: under `--each`, under a policy that is set on a running
//! job, and as `--comm-kernel` names them.

use serde_json::{Value, json};

use crate::counters::{TWO, counters, with_cupti};

#[test]
fn each_gives_every_kernel_of_unknown_size_a_row_of_its_own() {
    let step = "customname:spin_a custom*2 customname:spin_b custom sync ".repeat(12);
    // With `-e` and `bare`, neither a launcher nor NCCL tells how many ranks the job has.
    for start in ["", "-e bare"] {
        let arguments = format!("--each {TWO} --ranks local:0 --comm-kernel spin_* -- JOB {start} {step}");
        let report = counters(&with_cupti(), &[], &arguments).succeeded().json();
        let row = |it: &Value| json!([it["provider_kernel"], it["size"], it["counters"]["per_step"], it["passes"]]);
        let mut rows = Vec::from_iter(report["ranges"].as_array().unwrap().iter().map(row));
        rows.sort_by_key(Value::to_string);
        assert_eq!(rows, [json!(["spin_a", null, 2, 2]), json!(["spin_b", null, 1, 2])], "{start}");
    }
}
