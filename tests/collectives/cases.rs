//! Seeded random collectives, and checking a rank's whole memory after each against an oracle's result.

use std::ops::Range;
use std::sync::Arc;

use gpulane::cudarc::driver::sys::{CUgraphInstantiate_flags as Flags, CUstreamCaptureMode as Mode};
use gpulane::cudarc::driver::{CudaGraph, CudaStream};
use gpulane::half::{bf16, f16};
use gpulane::{After, Algorithm, Buffers, Collective, DataType, Error, ReduceOp, RegionSlice, Rights, Team};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Broadcast,
    Reduce,
    AllReduce,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Start {
    Host,
    Request,
    Stream,
    Graph,
}

/// All ranks draw the same.
#[derive(Debug)]
pub struct Case {
    seed: u64,
    pub kind: Kind,
    pub data_type: DataType,
    pub op: ReduceOp,
    pub root: usize,
    pub size: usize,
    /// The elements of a part.
    pub count: usize,
    is_in_place: bool,
    start: Start,
    algorithm: Option<Algorithm>,
}

/// Gives the bytes that a rank's output must hold, given its input. What it gives for a rank that has no output is ignored.
pub type Oracle<'a> = &'a dyn Fn(&Case, usize, &[u8]) -> Vec<u8>;

/// A number of any of the types, without loss.
#[derive(Clone, Copy)]
pub enum Number {
    Whole(i128),
    Real(f64),
}

pub fn is_real(data_type: DataType) -> bool {
    matches!(data_type, DataType::F16 | DataType::Bf16 | DataType::F32 | DataType::F64)
}

pub fn decode(data_type: DataType, bytes: &[u8]) -> Vec<Number> {
    let is_signed = matches!(data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64);
    let number = |bytes: &[u8]| match data_type {
        DataType::F16 => Number::Real(bytemuck::pod_read_unaligned::<f16>(bytes).into()),
        DataType::Bf16 => Number::Real(bytemuck::pod_read_unaligned::<bf16>(bytes).into()),
        DataType::F32 => Number::Real(bytemuck::pod_read_unaligned::<f32>(bytes).into()),
        DataType::F64 => Number::Real(bytemuck::pod_read_unaligned(bytes)),
        _ => {
            let sign = -i128::from(is_signed && bytes[bytes.len() - 1] > 127);
            Number::Whole(bytes.iter().rev().fold(sign, |high, &byte| high << 8 | i128::from(byte)))
        }
    };
    bytes.chunks(data_type.size()).map(number).collect()
}

pub fn encode(data_type: DataType, numbers: impl IntoIterator<Item = Number>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for number in numbers {
        match (number, data_type) {
            (Number::Whole(whole), _) => bytes.extend(&whole.to_le_bytes()[..data_type.size()]),
            (Number::Real(real), DataType::F16) => bytes.extend(f16::from_f32(real as f32).to_le_bytes()),
            (Number::Real(real), DataType::Bf16) => bytes.extend(bf16::from_f32(real as f32).to_le_bytes()),
            (Number::Real(real), DataType::F32) => bytes.extend((real as f32).to_le_bytes()),
            (Number::Real(real), _) => bytes.extend(real.to_le_bytes()),
        }
    }
    bytes
}

impl Case {
    fn draw(seed: u64, size: usize, has_gpu: bool) -> Self {
        use {DataType::*, Kind::*, ReduceOp::*};
        let mut random = fastrand::Rng::with_seed(seed);
        let kinds =
            [Broadcast, Reduce, AllReduce, AllReduce, AllGather, ReduceScatter, Gather, Scatter, AllToAll];
        let algorithms = [
            Algorithm::OneShot,
            Algorithm::TwoShot,
            Algorithm::Ring,
            Algorithm::Tree,
            Algorithm::Hierarchical,
        ];
        let most = random.choice([0, 1, 9, 300, 300, 5000, 5000, 300_000 / (size * size)]).unwrap();
        Self {
            seed,
            kind: random.choice(kinds).unwrap(),
            data_type: random
                .choice([I8, U8, I16, U16, I32, U32, I64, U64, F16, F16, Bf16, Bf16, F32, F32, F64])
                .unwrap(),
            op: random.choice([Sum, Product, Min, Max, Average]).unwrap(),
            root: random.usize(..size),
            size,
            count: random.usize(most / 2..=most),
            is_in_place: random.bool(),
            start: random
                .choice([Start::Host, Start::Request, Start::Stream, Start::Graph])
                .filter(|_| has_gpu)
                .unwrap_or(Start::Host),
            algorithm: random.choice(algorithms).filter(|_| random.bool()),
        }
    }

    /// The elements that an all-to-all sends from one rank to another.
    pub fn between(&self, from: usize, to: usize) -> usize {
        let pair =
            if self.is_in_place { from.min(to) * self.size + from.max(to) } else { from * self.size + to };
        fastrand::Rng::with_seed(self.seed << 20 | pair as u64)
            .usize(..=2 * self.count)
            .saturating_sub(self.count / 2)
    }

    pub fn counts(&self, rank: usize) -> [Vec<usize>; 2] {
        let ranks = 0..self.size;
        [
            ranks.clone().map(|to| self.between(rank, to)).collect(),
            ranks.map(|from| self.between(from, rank)).collect(),
        ]
    }

    /// The bytes of a rank's input and output. One that it does not use has none.
    pub fn lens(&self, rank: usize) -> [usize; 2] {
        let (one, all, root) = (self.count, self.count * self.size, usize::from(rank == self.root));
        let counts = match self.kind {
            Kind::Broadcast => [one * root, one],
            Kind::Reduce => [one, one * root],
            Kind::AllReduce => [one, one],
            Kind::AllGather => [one, all],
            Kind::ReduceScatter => [all, one],
            Kind::Gather => [one, all * root],
            Kind::Scatter => [all * root, one],
            Kind::AllToAll => self.counts(rank).map(|counts| counts.iter().sum()),
        };
        counts.map(|count| count * self.data_type.size())
    }

    /// Reals are such that `f32` holds every partial result exactly, and a half type does not.
    pub fn input(&self, rank: usize) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(!self.seed << 12 | rank as u64);
        let number = |_| match self.op {
            _ if !is_real(self.data_type) => Number::Whole(random.i64(..).into()),
            ReduceOp::Product if rank >= 12 => Number::Real(random.choice([-1.0, 0.5]).unwrap()),
            ReduceOp::Product => Number::Real(random.choice([-2.0, -1.0, 0.5, 1.0, 1.5]).unwrap()),
            _ => Number::Real(f64::from(random.i32(1..256) * random.choice([-1, 1, 8]).unwrap())),
        };
        encode(self.data_type, (0..self.lens(rank)[0] / self.data_type.size()).map(number))
    }

    /// The result of a reduction, given the sum if it is an average.
    pub fn finish(&self, numbers: Vec<Number>) -> Vec<u8> {
        let divisor = if self.op == ReduceOp::Average { self.size } else { 1 };
        let divide = |number| match number {
            Number::Whole(_) => match decode(self.data_type, &encode(self.data_type, [number]))[0] {
                Number::Whole(wrapped) => Number::Whole(wrapped / divisor as i128),
                real => real,
            },
            Number::Real(real) => Number::Real(real / divisor as f64),
        };
        encode(self.data_type, numbers.into_iter().map(divide))
    }

    fn call<'a, B: Buffers>(
        &self,
        team: &'a Team,
        buffers: B,
        algorithm: Option<Algorithm>,
    ) -> Collective<'a, B> {
        let ([sends, receives], &Self { op, root, .. }) = (self.counts(team.rank()), self);
        let collective = match self.kind {
            Kind::Broadcast => team.broadcast(buffers, root),
            Kind::Reduce => team.reduce(buffers, op, root),
            Kind::AllReduce => team.all_reduce(buffers, op),
            Kind::AllGather => team.all_gather(buffers),
            Kind::ReduceScatter => team.reduce_scatter(buffers, op),
            Kind::Gather => team.gather(buffers, root),
            Kind::Scatter => team.scatter(buffers, root),
            Kind::AllToAll => team.all_to_all_v(buffers, &sends, &receives),
        };
        algorithm.into_iter().fold(collective.data_type(self.data_type), Collective::algorithm)
    }

    /// Where the input and the output lie in a rank's memory. Each rank has its own alignment, and guards between the two.
    fn ranges(&self, rank: usize) -> [Range<usize>; 2] {
        let (lens, mut random) = (self.lens(rank), fastrand::Rng::with_seed(self.seed + rank as u64));
        let mut skew = || random.choice([0, 0, 0, self.data_type.size(), 1]).unwrap();
        let first = 16 + skew();
        let has_parts =
            matches!(self.kind, Kind::AllGather | Kind::ReduceScatter | Kind::Gather | Kind::Scatter);
        let starts = match self.is_in_place {
            true => lens.map(|len| {
                first
                    + if has_parts && len < lens[0].max(lens[1]) && !lens.contains(&0) {
                        rank * len
                    } else {
                        0
                    }
            }),
            false => [first, (first + lens[0] + 16).next_multiple_of(16) + skew()],
        };
        [0, 1].map(|side| starts[side]..starts[side] + lens[side])
    }

    /// Does it on `memory`, which is as it was if this fails.
    fn perform(
        &self,
        team: &Team,
        stream: Option<&Arc<CudaStream>>,
        memory: &mut [u8],
        algorithm: Option<Algorithm>,
    ) -> gpulane::Result<()> {
        let [input, output] = self.ranges(team.rank());
        let whole = input.start.min(output.start)..input.end.max(output.end);
        let Some(stream) = stream.filter(|_| self.start != Start::Host) else {
            if self.is_in_place {
                return self.call(team, &mut memory[whole], algorithm).wait().map(drop);
            }
            let (low, high) = memory.split_at_mut(output.start);
            return gpulane::scope(|scope| {
                self.call(team, (scope.lend(&low[input]), &mut high[..output.len()]), algorithm)
                    .wait()
                    .map(drop)
            });
        };
        let mut region = team.worker().register(team.context().alloc::<u8>(memory.len())?, Rights::NONE)?;
        let (whole, pair) = (region.slice(whole)?, (region.slice(input)?, region.slice(output)?));
        let after = |slice: &RegionSlice| After::new(stream, slice.clone());
        let on_stream = || match self.is_in_place {
            true => self.call(team, whole.clone(), algorithm).start_on(stream),
            false => self.call(team, pair.clone(), algorithm).start_on(stream),
        };
        let graph = (self.start == Start::Graph).then(|| capture(stream, on_stream)).transpose()?;
        // Where ranks are threads, making a graph could wait for another rank's launch.
        graph.iter().try_for_each(|_| team.barrier().wait())?;
        // A graph's first launch finds zeros.
        graph.iter().try_for_each(|graph| graph.launch().and_then(|()| stream.synchronize()))?;
        stream.memcpy_htod(memory, &mut region.view_mut())?;
        match &graph {
            Some(graph) => graph.launch()?,
            None if self.start == Start::Stream => on_stream()?,
            None if self.is_in_place => drop(self.call(team, after(&whole), algorithm).start().wait()?),
            None => drop(self.call(team, (after(&pair.0), after(&pair.1)), algorithm).start().wait()?),
        }
        // Where ranks are threads, a copy that waits behind a collective would block another rank's allocations.
        if std::thread::current().name() != Some("main") {
            stream.synchronize()?;
        }
        stream.memcpy_dtoh(&region.view(), memory)?;
        stream.synchronize()?;
        team.status()
    }
}

pub fn capture(
    stream: &Arc<CudaStream>,
    work: impl FnOnce() -> gpulane::Result<()>,
) -> gpulane::Result<CudaGraph> {
    stream.begin_capture(Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let (result, graph) =
        (work(), stream.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?);
    result.map(|()| graph.expect("the capture is whole"))
}

/// Every rank calls it. `GPULANE_TEST_CASES` overrides `cases`.
pub fn check(team: &Team, cases: u64, oracle: Oracle) {
    let cases = std::env::var("GPULANE_TEST_CASES").map_or(cases, |text| text.parse().unwrap());
    let (rank, stream) =
        (team.rank(), team.context().gpu().map(|_| team.context().cuda().unwrap().new_stream().unwrap()));
    for seed in (0..cases).map(|nth| 100_000 * team.size() as u64 + nth) {
        let case = Case::draw(seed, team.size(), stream.is_some());
        let ([input, output], own) = (case.ranges(rank), case.input(rank));
        let mut memory = vec![0xa5; input.end.max(output.end) + 16];
        memory[input].copy_from_slice(&own);
        let (mut expected, result) = (memory.clone(), oracle(&case, rank, &own));
        expected[output.clone()].copy_from_slice(&result[..output.len()]);
        let result = match case.perform(team, stream.as_ref(), &mut memory, case.algorithm) {
            Err(Error::InvalidArgument { reason, .. }) if reason.contains("that algorithm cannot") => {
                case.perform(team, stream.as_ref(), &mut memory, None)
            }
            other => other,
        };
        result.unwrap_or_else(|error| panic!("rank {rank}, {case:?}: {error}"));
        let wrong = memory.iter().zip(&expected).position(|(got, expected)| got != expected);
        assert_eq!(
            wrong,
            None,
            "rank {rank}, output at {output:?}, {case:?}, {}",
            team.last_choice().unwrap()
        );
    }
}
