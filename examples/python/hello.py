"""Two processes swap arrays, and then sum them. It needs only NumPy, and takes a GPU tensor or a CuPy array in the same calls.

gpulane launch -n 2 -- python hello.py
"""

import asyncio

import numpy as np

import gpulane


async def main() -> None:
    team = gpulane.Team.from_env()
    after, before = (team.rank + 1) % team.size, (team.rank - 1) % team.size
    grid = np.full((4, 4), team.rank + 1.0)

    # Our last column becomes the next rank's first.
    await asyncio.gather(team.peer(after).send(1, grid[:, -1]), team.peer(before).recv(1, grid[:, 0]))
    assert (grid[:, 0] == before + 1).all()

    team.all_reduce(grid).wait()
    assert (grid == team.size * (team.size + 1) / 2).all()
    print(f"rank {team.rank} has a column of rank {before}, and the sum {grid[0, 0]}")


if __name__ == "__main__":
    asyncio.run(main())
