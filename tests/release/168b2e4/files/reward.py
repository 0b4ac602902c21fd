async def letters(episode):
    return (episode.reply.count("A") + len(episode.calls)) / 4
