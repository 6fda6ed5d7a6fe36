//! What one GPU moves in a collective, worked out from the source of NCCL 2.30, and what its counters would then read.
//! None of these counts is measured. Only the factors in [`Traffic::counts`] come from measurements of other work.

use rangeshim_protocol::Op;

use super::Collective;

/// The bytes that one GPU moves along each route, for each byte of payload. The flags of NCCL's protocol are included.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub nvlink_out: f64,
    pub nvlink_in: f64,
    pub host_writes: f64,
    pub host_reads: f64,
    /// The bytes that cross PCIe to and from a network card or another GPU, without touching host memory.
    pub device_out: f64,
    pub device_in: f64,
    /// Whether the kernel polls flags in host memory while it runs, as it does for any connection to the network.
    pub polls_the_host: bool,
}

/// How a ring goes from one GPU to the next.
#[derive(Clone, Copy, Debug)]
pub enum Hop {
    Nvlink,
    PciePeer,
    /// NCCL's SHM transport, or the network without GPUDirect RDMA.
    Host,
    /// The network with GPUDirect RDMA.
    Rdma,
}

const GPUS_IN_A_NODE: u32 = 8;

impl Traffic {
    /// Adds `bytes` sent over `hop`, and as many received.
    fn add(&mut self, hop: Hop, protocol: &str, bytes: f64) {
        let (sent, received) = match hop {
            Hop::Nvlink => (&mut self.nvlink_out, &mut self.nvlink_in),
            Hop::Host => (&mut self.host_writes, &mut self.host_reads),
            // LL sends from host memory even with GPUDirect RDMA (`sendProxyConnect` in `transport/net.cc`).
            Hop::Rdma if protocol == "LL" => (&mut self.host_writes, &mut self.device_in),
            Hop::Rdma | Hop::PciePeer => (&mut self.device_out, &mut self.device_in),
        };
        *sent += bytes;
        *received += bytes;
        self.polls_the_host |= matches!(hop, Hop::Host | Hop::Rdma);
    }

    /// What an H100's counters would read for this traffic, in a kernel of `time_ns` with `payload` bytes.
    pub fn counts(&self, payload: u64, time_ns: u64) -> Vec<(&'static str, f64)> {
        let bytes = |per_byte: f64| per_byte * payload as f64;
        // In each of 16 channels, a thread reads a sector from the host about once a microsecond.
        let polled = if self.polls_the_host { 16.0 * 32.0 * time_ns as f64 / 1000.0 } else { 0.0 };
        // Flags and the launch are given 16 KiB of writes to the host, and 256 KiB on PCIe.
        let host_writes = bytes(self.host_writes) + 16384.0;
        let host_reads = bytes(self.host_reads) + polled;
        let on_pcie = |data: f64, reads_answered: f64| 1.3 * data + 0.2 * reads_answered + 262144.0;
        // L2 counts half of all sectors twice, as they pass between its two partitions.
        let sectors = |bytes: f64| 1.5 * bytes / 32.0;
        // NVLink's headers add 14% to the data, and 0.8 bytes of answers go the other way for each byte.
        let on_nvlink = |this_way: f64, other_way: f64| bytes(1.14 * this_way + 0.8 * other_way);
        vec![
            ("sm__cycles_active.max", 1.98 * time_ns as f64),
            ("smsp__inst_executed.sum", bytes(0.04)),
            ("smsp__warps_active.sum", 1000.0),
            ("smsp__warps_issue_stalled_barrier.sum", 400.0),
            ("dram__bytes_read.sum", bytes(1.0)),
            ("dram__bytes_write.sum", bytes(1.0)),
            // Stores over NVLink do not pass through the sender's L2. Whether those to a peer on PCIe do is not known.
            ("lts__t_sectors_aperture_peer.sum", 0.0),
            ("lts__t_sectors_aperture_sysmem.sum", sectors(host_writes + host_reads)),
            ("lts__t_sectors_aperture_sysmem_op_write.sum", sectors(host_writes)),
            ("pcie__write_bytes.sum", on_pcie(host_writes + bytes(self.device_out), host_reads)),
            ("pcie__read_bytes.sum", on_pcie(host_reads + bytes(self.device_in), bytes(self.device_out))),
            ("nvltx__bytes_data_user.sum", bytes(self.nvlink_out)),
            ("nvlrx__bytes_data_user.sum", bytes(self.nvlink_in)),
            ("nvltx__bytes.sum", on_nvlink(self.nvlink_out, self.nvlink_in)),
            ("nvlrx__bytes.sum", on_nvlink(self.nvlink_in, self.nvlink_out)),
            ("nvltx__bytes.sum.peak_sustained_elapsed.per_second", 450e9),
            ("nvlrx__bytes.sum.peak_sustained_elapsed.per_second", 450e9),
        ]
    }
}

impl Collective {
    /// A collective that takes as long as its payload does at 20 GB/s, which is near no peak and is no sign of waiting.
    fn new(op: Op, payload: u64, nranks: u32, names: [&'static str; 2], traffic: Traffic) -> Collective {
        let [algorithm, protocol] = names;
        Collective { op, payload, nranks, algorithm, protocol, traffic, time_ns: payload / 20 }
    }

    /// A ring of `nranks`, in which `hops` gives the share of this GPU's channels that use each kind of hop.
    pub fn ring(op: Op, payload: u64, nranks: u32, protocol: &'static str, hops: &[(Hop, f64)]) -> Collective {
        // In each step a rank sends one rank's share of the payload. An all-reduce goes round twice (`runRing` in
        // `device/all_reduce.h`, `all_gather.h` and `reduce_scatter.h`).
        let steps = (nranks - 1) * if op == Op::AllReduce { 2 } else { 1 };
        let with_flags = match protocol {
            "LL" => 16.0 / 8.0,
            "LL128" => 128.0 / 120.0,
            _ => 1.0,
        };
        let mut traffic = Traffic::default();
        for (hop, share) in hops {
            traffic.add(*hop, protocol, share * with_flags * f64::from(steps) / f64::from(nranks));
        }
        Collective::new(op, payload, nranks, ["RING", protocol], traffic)
    }

    /// Rings over two nodes of 8 GPUs with a network card each. A ring leaves a node once, and the rings leave it by
    /// different GPUs, so one channel in eight of each GPU goes to the `network`.
    pub fn ring_on_two_nodes(op: Op, payload: u64, protocol: &'static str, network: Hop) -> Collective {
        let share = 1.0 / f64::from(GPUS_IN_A_NODE);
        Collective::ring(op, payload, 2 * GPUS_IN_A_NODE, protocol, &[(Hop::Nvlink, 1.0 - share), (network, share)])
    }

    /// NVLS on one node of 8 GPUs, where the switch reduces and copies. It has only the Simple protocol.
    pub fn nvls(op: Op, payload: u64) -> Collective {
        let own_share = 1.0 / f64::from(GPUS_IN_A_NODE);
        let (nvlink_out, nvlink_in) = match op {
            // A GPU stores its share once, and the switch delivers all shares to all GPUs.
            Op::AllGather => (own_share, 1.0),
            // The switch reads all shares from each GPU, and gives it the sum of its own.
            Op::ReduceScatter => (1.0, own_share),
            // An all-reduce does both.
            _ => (1.0 + own_share, 1.0 + own_share),
        };
        let traffic = Traffic { nvlink_out, nvlink_in, ..Traffic::default() };
        Collective::new(op, payload, GPUS_IN_A_NODE, ["NVLS", "SIMPLE"], traffic)
    }

    /// An all-reduce with NVLS inside each of two nodes. Each GPU exchanges the sum of its share over the `network`.
    pub fn nvls_tree(payload: u64, network: Hop) -> Collective {
        let mut traffic = Collective::nvls(Op::AllReduce, payload).traffic;
        traffic.add(network, "SIMPLE", 1.0 / f64::from(GPUS_IN_A_NODE));
        Collective::new(Op::AllReduce, payload, 2 * GPUS_IN_A_NODE, ["NVLS_TREE", "SIMPLE"], traffic)
    }
}
